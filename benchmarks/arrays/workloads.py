"""NumPy programs. Each makes its inputs, and returns a turn that gives a result to compare."""

import hashlib
import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

Turn = Callable[[], object]


def features() -> Turn:
    """Cleans, scales and expands tables of 15 to 150 MiB, then ranks their rows."""
    table = np.random.default_rng(0).standard_normal((300_000, 64))

    def score(rows: np.ndarray) -> float:
        clipped = np.clip(rows, -3, 3)
        scaled = (clipped - clipped.mean(0)) / clipped.std(0)
        expanded = np.concatenate([scaled, scaled * scaled], axis=1).astype(np.float32)
        weights = np.exp(expanded - expanded.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        return float(np.sort(np.where(weights > 0.01, weights, 0).sum(1))[-1000:].sum())

    return lambda: [score(table[:count]) for count in (300_000, 30_000, 120_000, 55_000)]


def stencil() -> Turn:
    """Diffuses and edge-detects images of 4 to 46 MiB."""
    image = np.random.default_rng(0).random((3000, 4000), np.float32)

    def edges(field: np.ndarray) -> float:
        for _ in range(3):
            padded = np.pad(field, 1, mode="edge")
            around = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
            field = 0.6 * field + 0.1 * around
        down, across = np.gradient(field)
        return float(np.sqrt(down * down + across * across).mean())

    return lambda: [edges(image[:side, : side * 4 // 3]) for side in (3000, 900, 2100, 1500)]


def zeroed() -> Turn:
    """Makes, checks and overwrites 256 MiB of zeros."""

    def fill() -> bool:
        array = np.zeros(2**25)
        was_clear = not array.any()
        array[:] = 1
        return was_clear

    return lambda: [fill() for _ in range(3)]


def small(statement: str) -> Turn:
    timer = timeit.Timer(statement, globals={"np": np, "a": np.ones(10), "b": np.ones(1000)})
    return lambda: timer.timeit(50_000) > 0


LARGE: dict[str, Callable[[], Turn]] = {"features": features, "stencil": stencil, "zeros": zeroed}
SMALL: dict[str, Callable[[], Turn]] = {
    statement: partial(small, statement)
    for statement in ("np.empty(10)", "np.zeros(10)", "a.copy()", "a + a", "(a * a).sum()", "b + b")
}
WORKLOADS = LARGE | SMALL


def load_turn(name: str) -> Callable[[int], dict[str, object]]:
    run = WORKLOADS[name]()

    def turn(_: int) -> dict[str, object]:
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "digest": hashlib.sha256(repr(result).encode()).hexdigest()}

    return turn
