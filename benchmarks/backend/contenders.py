"""The ways to run a model that are compared. The heap counts the live bytes of each."""

from collections.abc import Iterable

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
    settings = {MEMSTOW: None, **{f"{MEMSTOW}, {budget}": budget for budget in budgets}}
    return {
        name: Contender(
            install_options=KEEP_IDLE_PAGES,
            compile_options={"backend": "memstow", "options": {"budget": budget, "cache": False}},
        )
        for name, budget in settings.items()
    }
