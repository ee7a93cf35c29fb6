"""A pytest plugin for `--quick`, which runs the first case of each test that is not slow."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
COLLECTED = pytest.StashKey[list]()
"""Every test, before any is deselected."""


def read_rules():
    lines = (TESTS / "slow.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def matches(rule, nodeid):
    return nodeid.startswith(f"tests/{rule.removeprefix('!')}")


def is_slow(item, rules):
    last = next((rule for rule in reversed(rules) if matches(rule, item.nodeid)), "!")
    return not last.startswith("!") or item.get_closest_marker("slow") is not None


def split(items):
    """Returns the tests that are quick, and the others."""
    rules, seen, kept, dropped = read_rules(), set(), [], []
    for item in items:
        device = item.callspec.params.get("named_device") if hasattr(item, "callspec") else None
        test = item.path, item.originalname, device
        if test in seen or is_slow(item, rules):
            dropped.append(item)
        else:
            seen.add(test)
            kept.append(item)
    return kept, dropped


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.stash[COLLECTED] = list(items)
    if config.getoption("quick"):
        items[:], dropped = split(items)
        config.hook.pytest_deselected(items=dropped)
