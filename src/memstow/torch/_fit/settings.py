"""The arguments of `fit`, checked. This file does not import PyTorch."""

import os
from pathlib import Path
from typing import NamedTuple

from memstow._errors import ArgumentError
from memstow._sizes import parse_size
from memstow._text import quoted
from memstow.torch._offload_folders import check_folder

AUTO, MIN = "auto", "min"


class Settings(NamedTuple):
    budget: int | str
    """Bytes, `AUTO` or `MIN`."""
    exact: bool
    offload: Path | str | None
    """A folder, `AUTO`, or None to keep all state on the device."""
    compile: bool = False


def parse_settings(
    budget: object, exact: object, offload: object, compile: object = False
) -> Settings:
    return Settings(
        _parse_budget(budget),
        _parse_flag(exact, "exact"),
        _parse_offload(offload),
        _parse_flag(compile, "compile"),
    )


def _parse_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False; got {quoted(value)}")
    return value


def _parse_budget(budget: object) -> int | str:
    if isinstance(budget, str) and budget.strip().lower() in (AUTO, MIN):
        return budget.strip().lower()
    try:
        return parse_size(budget, "budget")  # type: ignore[arg-type]
    except ArgumentError as error:
        raise ArgumentError(f'{error}. It may also be "{AUTO}" or "{MIN}"') from None


def _parse_offload(offload: object) -> Path | str | None:
    if offload is None or (isinstance(offload, str) and offload == AUTO):
        return offload
    if not isinstance(offload, str | os.PathLike) or not os.fspath(offload):
        raise ArgumentError(f'offload must be "{AUTO}", a folder or None; got {quoted(offload)}')
    folder = Path(offload).expanduser().absolute()
    check_folder(folder)
    return folder
