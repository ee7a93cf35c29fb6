"""Trains on varying shapes under PyTorch's CUDA allocator and memstow's. Prints a Markdown table.

It needs nothing but PyTorch. With --device cpu it runs small models, only to show that it works.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import memstow
from benchmarks.terminal import MiB, table


class Contender(NamedTuple):
    settings: str = ""
    """PyTorch's own."""
    kind: str | None = None
    is_static: bool = False


CONTENDERS = {
    "PyTorch": Contender(),
    "PyTorch, expandable": Contender("expandable_segments:True"),
    "memstow, pooled": Contender(kind="pooled"),
    "memstow, heap": Contender(kind="heap"),
    "memstow, static": Contender(kind="heap", is_static=True),
}
SHAPES = 12


def transformer(scale: int) -> tuple[nn.Module, Callable[[float], tuple[int, ...]]]:
    width = 64 * scale
    layer = nn.TransformerEncoderLayer(width, scale, 4 * width, batch_first=True)
    model = nn.TransformerEncoder(layer, scale, enable_nested_tensor=False)
    return model, lambda share: (2 * scale, int(64 * scale * share), width)


def convolutions(scale: int) -> tuple[nn.Module, Callable[[float], tuple[int, ...]]]:
    layers: list[nn.Module] = []
    for before, after in ((3, 8 * scale), (8 * scale, 16 * scale), (16 * scale, 32 * scale)):
        layers += [nn.Conv2d(before, after, 3, 2), nn.BatchNorm2d(after), nn.ReLU()]
        layers += [nn.Conv2d(after, after, 3), nn.ReLU()]
    return nn.Sequential(*layers), lambda share: (
        4 * scale,
        3,
        32 + 32 * scale,
        64 + int(64 * scale * share),
    )


MODELS = {"transformer": transformer, "convolutions": convolutions}


def training_step(name: str, device: str) -> Callable[[int], Tensor]:
    """Step n trains on the nth of twelve shapes, in a fixed shuffled order."""
    torch.manual_seed(0)
    model, shape_for = MODELS[name](8 if device == "cuda" else 1)
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    shares = [random.Random(number).uniform(0.25, 1) for number in range(SHAPES)]

    def step(number: int) -> Tensor:
        loss: Tensor = (
            model(torch.randn(shape_for(shares[number % SHAPES]), device=device)).square().mean()
        )
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(contender: Contender, device: str, steps: int) -> dict[str, Any]:
    """By model. Its first half of the steps warms up."""
    if contender.kind:
        memstow.install(device, allocator=contender.kind)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.ones(1).sqrt()
    results = {}
    for name in MODELS:
        plain = training_step(name, device)
        step = memstow.static(plain) if contender.is_static else plain
        losses = [step(number).item() for number in range(steps // 2)]
        start = time.perf_counter()
        warm = [step(number) for number in range(steps // 2, steps)]
        losses += [loss.item() for loss in warm]
        seconds = (time.perf_counter() - start) / len(warm)
        digest = hashlib.sha256(repr(losses).encode()).hexdigest()
        del plain, step, warm
        results[name] = {"seconds": seconds, "digest": digest, **_take_peaks(device)}
    return results


def _take_peaks(device: str) -> dict[str, int]:
    """Through PyTorch's own functions, which memstow answers when it is installed."""
    if device == "cpu":
        stats = memstow.stats()
        memstow.release()
        memstow.reset_peak()
        return {"live": stats.peak_live_bytes, "reserved": stats.peak_reserved_bytes}
    peaks = {
        "live": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peaks


def measure_apart(name: str, device: str, steps: int) -> dict[str, Any]:
    """In a process of its own, since an allocator cannot be changed."""
    settings = CONTENDERS[name].settings
    environment = {
        **os.environ,
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "PYTORCH_ALLOC_CONF": settings,
    }
    environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    words = "--device", device, "--steps", str(steps), "--contender", name
    command = [sys.executable, "-m", "benchmarks.gpu", *words]
    results: dict[str, Any] = json.loads(subprocess.check_output(command, env=environment))
    return results


def compare(device: str, steps: int, rounds: int) -> str:
    names = list(CONTENDERS) if device == "cuda" else ["PyTorch", "memstow, static"]
    runs = [{name: measure_apart(name, device, steps) for name in names} for _ in range(rounds)]
    rows = []
    for model in MODELS:
        if len({run[name][model]["digest"] for run in runs for name in names}) > 1:
            raise SystemExit(f"{model}: the losses differ between allocators")
        for name in names:
            last = runs[-1][name][model]
            ratio = median(
                run[name][model]["seconds"] / run["PyTorch"][model]["seconds"] for run in runs
            )
            sizes = (f"{last[key] / MiB:,.0f}" for key in ("live", "reserved"))
            rows.append([model, name, *sizes, f"{1000 * last['seconds']:.1f}", f"{ratio:.2f}"])
    header = ["Model", "Allocator", "Live, MiB", "Reserved, MiB", "Step, ms", "Time, PyTorch = 1"]
    return table(f"Peaks and warm steps, over {SHAPES} shapes", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--steps", type=int, default=4 * SHAPES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--contender", choices=list(CONTENDERS), help="run just this one, here")
    options = parser.parse_args()
    if options.contender:
        print(json.dumps(measure(CONTENDERS[options.contender], options.device, options.steps)))
        return
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU; DEVICE=cpu runs what does not need one")
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}", flush=True)
    print(compare(options.device, options.steps, options.rounds))


if __name__ == "__main__":
    main()
