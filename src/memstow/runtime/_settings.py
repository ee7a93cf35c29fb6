"""An allocator's settings, from arguments and from MEMSTOW_* variables."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from memstow import _core
from memstow._errors import ArgumentError, InputWarning
from memstow._sizes import format_size, parse_size
from memstow._text import listed, quoted

KINDS = ("naive", "pooled", "rounded", "heap")
KIND_VARIABLE = "MEMSTOW_ALLOCATOR"
LIMIT_VARIABLE = "MEMSTOW_LIMIT"

_MiB = 1024**2
_FOREVER_SECONDS = 1e9
_TRUTHS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

Settings = dict[str, Any]
"""Checked values, by the name of their argument."""


class Default:
    """An argument that was left out, and so may come from the environment. It shows as `value`."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return repr(self.value)


def default(value: object) -> Any:
    return Default(value)


def parse_kind(kind: object, name: str = "allocator") -> str:
    if isinstance(kind, Default):
        return parse_kind(_variable(KIND_VARIABLE) or kind.value, KIND_VARIABLE)
    if not isinstance(kind, str) or kind not in KINDS:
        raise ArgumentError(f"{name} must be one of {listed(KINDS)}; got {quoted(kind)}")
    return kind


def parse_limit(limit: Any, name: str = "limit") -> int | str | None:
    if limit is None or _is_auto(limit):
        return limit and "auto"
    limit_bytes = parse_size(limit, name)
    if limit_bytes < 2 * _MiB:
        raise ArgumentError(
            f"a {name} of {format_size(limit_bytes)} is less than one 2 MiB page; "
            'give a unit, as in "512MiB", or "auto"'
        )
    return limit_bytes


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _as_number(value: object) -> float:
    """The value as a float, or NaN if it is not a number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan


def _parse_idle_seconds(seconds: object, name: str) -> float | None:
    if seconds is None:
        return None
    if not (number := _as_number(seconds)) >= 0:
        raise ArgumentError(f"{name} must be a number from 0, or None; got {quoted(seconds)}")
    return number if number < _FOREVER_SECONDS else None


def _parse_flag(flag: object, name: str) -> bool:
    if not isinstance(flag, bool):
        raise ArgumentError(f"{name} must be True or False; got {quoted(flag)}")
    return flag


def _parse_percent(percent: object, name: str) -> float:
    if not 0 <= (number := _as_number(percent)) <= 100:
        raise ArgumentError(f"{name} must be a number from 0 to 100; got {quoted(percent)}")
    return number


def _parse_cap(cap: Any, name: str) -> int | str | None:
    return cap and "auto" if cap is None or _is_auto(cap) else parse_size(cap, name)


def _size_from(least: int) -> Callable[[Any, str], int]:
    def parse(size: Any, name: str) -> int:
        count = parse_size(size, name)
        if not least <= count <= 2**34:
            bounds = f"from {format_size(least)} to 16 GiB"
            raise ArgumentError(f"{name} must be a size {bounds}; got {quoted(size)}")
        return count

    return parse


class _Setting(NamedTuple):
    variable: str
    value: object
    parse: Callable[[Any, str], object]
    kinds: tuple[str, ...] = KINDS


_POOLS = ("pooled", "rounded")
_SETTINGS = {
    "limit": _Setting(LIMIT_VARIABLE, None, parse_limit),
    "idle_seconds": _Setting("MEMSTOW_IDLE_SECONDS", 10, _parse_idle_seconds),
    "huge_pages": _Setting("MEMSTOW_HUGE_PAGES", True, _parse_flag),
    "page_size": _Setting("MEMSTOW_POOL_PAGE_SIZE", 4096, _size_from(32), _POOLS),
    "large_size": _Setting("MEMSTOW_POOL_LARGE_SIZE", 2 * _MiB, _size_from(1), ("pooled",)),
    "linear_cutoff": _Setting(
        "MEMSTOW_POOL_LINEAR_CUTOFF", 16 * _MiB, _size_from(_MiB), ("rounded",)
    ),
    "reserve_percent": _Setting("MEMSTOW_POOL_RESERVE_PERCENT", 5, _parse_percent, _POOLS),
    "max_cached": _Setting("MEMSTOW_POOL_MAX_CACHED", "auto", _parse_cap, _POOLS),
}


def resolve(kind: str, given: Mapping[str, object], earlier: Settings | None = None) -> Settings:
    """Checks the given settings, and completes them for this kind of allocator.

    A setting that is not given keeps its `earlier` value. One that has none, or is given as a
    Default, comes from its environment variable, or else takes its default.
    """
    fitting = {name: each for name, each in _SETTINGS.items() if kind in each.kinds}
    for name in given:
        if name not in fitting:
            raise ArgumentError(f"{kind!r} has no setting {quoted(name)}, only {listed(fitting)}")
    if earlier is None:
        _warn_of_unknown_variables()
    settings = dict(earlier or {})
    labels = {name: name for name in fitting}
    for name, setting in fitting.items():
        if name in settings and name not in given:
            continue
        value = given.get(name, Default(setting.value))
        if isinstance(value, Default) and (text := _variable(setting.variable)):
            labels[name], value = setting.variable, _from_text(text, setting)
        settings[name] = setting.parse(
            value.value if isinstance(value, Default) else value, labels[name]
        )
    if kind == "rounded":
        _check_rounded(settings, labels)
    return settings


def _check_rounded(settings: Settings, labels: Mapping[str, str]) -> None:
    for name in ("page_size", "linear_cutoff"):
        if settings[name].bit_count() != 1:
            raise ArgumentError(
                f"{labels[name]} must be a power of two for 'rounded'; got {settings[name]}"
            )
    if settings["linear_cutoff"] < settings["page_size"]:
        raise ArgumentError(f"{labels['linear_cutoff']} must be at least {labels['page_size']}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _from_text(text: str, setting: _Setting) -> object:
    if text.lower() == "none":
        return None
    if setting.parse is _parse_flag:
        return _TRUTHS.get(text.lower(), text)
    if setting.parse in (_parse_idle_seconds, _parse_percent):
        try:
            return float(text.removesuffix("%"))
        except ValueError:
            return text
    return text


def _warn_of_unknown_variables() -> None:
    known = [s.variable for s in _SETTINGS.values() if s.variable.startswith("MEMSTOW_POOL_")]
    for name in os.environ:
        if name.startswith("MEMSTOW_POOL_") and name not in known:
            warnings.warn(f"{name} is ignored; try {listed(known)}", InputWarning, stacklevel=1)


def to_native(settings: Settings) -> _core.Settings:
    every: Settings = {name: setting.value for name, setting in _SETTINGS.items()} | settings
    limit, cap = every["limit"], every["max_cached"]
    return _core.Settings(
        limit_bytes=None if limit == "auto" else limit,
        heed_headroom=limit == "auto",
        huge_pages=every["huge_pages"],
        idle_seconds=every["idle_seconds"],
        page_bytes=every["page_size"],
        large_bytes=every["large_size"],
        cutoff_bytes=every["linear_cutoff"],
        reserve_share=every["reserve_percent"] / 100,
        most_cached_bytes=None if cap == "auto" else 2**64 - 1 if cap is None else cap,
    )
