"""The ways to run a model that are compared. The heap counts the live bytes of each."""

from collections.abc import Iterable, Mapping

from benchmarks.contest import KEEP_IDLE_PAGES, Contender

EAGER, INDUCTOR, MEMSTOW = "eager", "Inductor", "memstow"


def eager() -> dict[str, Contender]:
    return {EAGER: Contender(install_options=KEEP_IDLE_PAGES)}


def inductor(shares: Iterable[float] = ()) -> dict[str, Contender]:
    """Inductor with its defaults, and with each share as its `activation_memory_budget`."""
    settings = {INDUCTOR: 1.0} | {f"{INDUCTOR}, {share}": share for share in shares}
    return {
        name: Contender(
            install_options=KEEP_IDLE_PAGES,
            compile_options={"activation_memory_budget": share},
            is_exact=False,
        )
        for name, share in settings.items()
    }


def memstow(budgets: Iterable[str] = ()) -> dict[str, Contender]:
    """memstow's backend with no budget, and with each of these budgets."""
    field = budgeted(None)
    for budget in budgets:
        field |= budgeted(budget)
    return field


def budgeted(budget: str | None) -> dict[str, Contender]:
    options = {"backend": "memstow", "options": {"budget": budget, "cache": False}}
    name = f"{MEMSTOW}, {budget}" if budget else MEMSTOW
    return {name: Contender(install_options=KEEP_IDLE_PAGES, compile_options=options)}


def inexact(budget: str, kernels: str = "eager", *, freeze: bool = False) -> dict[str, Contender]:
    """memstow's backend where rounding may change."""
    name = f"{MEMSTOW}, {budget}, " + ("sliced" if kernels == "eager" else "Inductor's kernels")
    options = {
        "budget": budget,
        "cache": False,
        "exact": False,
        "kernels": kernels,
        "freeze": freeze,
    }
    return {name + ", frozen" * freeze: _inexact({"backend": "memstow", "options": options})}


def frozen_inductor() -> dict[str, Contender]:
    return {f"{INDUCTOR}, frozen": _inexact({}, TORCHINDUCTOR_FREEZING="1")}


def _inexact(compile_options: Mapping[str, object], **environment: str) -> Contender:
    return Contender(
        environment=environment,
        install_options=KEEP_IDLE_PAGES,
        compile_options=compile_options,
        is_exact=False,
    )
