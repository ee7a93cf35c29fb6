"""How `memstow run --budget` reaches every Python process of a run: through its environment."""

import contextlib
import os
from collections.abc import Mapping

from memstow._errors import ArgumentError, HookError
from memstow._text import quoted
from memstow.torch._fit.settings import AUTO, Settings, parse_settings

BUDGET_VARIABLE = "MEMSTOW_BUDGET"
INEXACT_VARIABLE = "MEMSTOW_INEXACT"
OFFLOAD_VARIABLE = "MEMSTOW_OFFLOAD"

# PyTorch reads the first of these that is set. Only the first is read by every version and by ROCm.
_ALLOCATOR_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_TRUTHS = {"": False, "0": False, "false": False, "1": True, "true": True}


def read_budget(environment: Mapping[str, str]) -> Settings | None:
    """The settings of `fit` in an environment, or None if it has no budget."""
    if not (budget := environment.get(BUDGET_VARIABLE, "").strip()):
        return None
    inexact = environment.get(INEXACT_VARIABLE, "").strip().lower()
    if inexact not in _TRUTHS:
        raise ArgumentError(f"{INEXACT_VARIABLE} must be 0 or 1; got {quoted(inexact)}")
    offload = environment.get(OFFLOAD_VARIABLE) or AUTO
    return parse_settings(budget, not _TRUTHS[inexact], None if offload == "none" else offload)


def budget_variables(
    budget: str | None, inexact: bool, offload: str | None, device: str
) -> dict[str, str]:
    """The variables that pass these options on. An option that is left out keeps its variable."""
    for option, value in (("--budget", budget), ("--offload", offload)):
        if value is not None and not value.strip():
            raise ArgumentError(f"the value of {option} is empty")
    options = {
        BUDGET_VARIABLE: budget,
        INEXACT_VARIABLE: "1" if inexact else None,
        OFFLOAD_VARIABLE: offload,
    }
    variables = {name: value for name, value in options.items() if value is not None}
    if (settings := read_budget({**os.environ, **variables})) is None:
        if variables:
            raise ArgumentError("--inexact and --offload need a budget; try `--budget auto`")
        return {}
    if settings.offload not in (None, AUTO):
        # The program may change its folder.
        variables[OFFLOAD_VARIABLE] = str(settings.offload)
    return variables | (_expandable_segments() if device == "cpu" else {})


def _expandable_segments() -> dict[str, str]:
    """Keeps a GPU's reserved memory close to its live bytes, unless the user chose otherwise."""
    name = next(
        (each for each in _ALLOCATOR_VARIABLES if os.environ.get(each)), _ALLOCATOR_VARIABLES[0]
    )
    chosen = os.environ.get(name, "")
    if "expandable_segments" in chosen or "backend" in chosen:
        return {}
    return {name: ",".join(filter(None, (chosen, "expandable_segments:True")))}


def build_ahead() -> None:
    """Compiles the recorder while the program does not yet take up the container's memory."""
    from memstow.torch._hooks.build import build_recorder, find_torch

    # If this cannot work, the program says why when it first needs the recorder.
    with contextlib.suppress(HookError):
        build_recorder(find_torch(), must_cache=True)


def apply_budget() -> None:
    """Call this once PyTorch is imported."""
    if (settings := read_budget(os.environ)) is not None:
        from memstow.torch._hooks.library import require_torch

        require_torch("--budget")
        from memstow.torch._fit.api import fit_everything

        fit_everything(settings)
