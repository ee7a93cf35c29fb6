"""Memory and time of four jobs on one GPU: plainly, under three peers, and under memstow.

It needs PyTorch, transformers and accelerate, and no network. With --small it only shows that it
works.
"""

import argparse
import contextlib
import gc
import time
import zlib
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

import memstow
from benchmarks.terminal import MiB, table

WARM_STEPS, TIMED_STEPS = 3, 3
PLAIN, CHECKPOINTING, SAVE_ON_CPU, ACCELERATE = (
    "plain",
    "checkpointing",
    "save_on_cpu",
    "accelerate",
)


class Sizes(NamedTuple):
    width: int
    layers: int
    tokens: int


class LowRank(nn.Module):
    """LoRA, without a library that the machine may lack."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        like: Any = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base, self.down = base, nn.Linear(base.in_features, 16, **like)
        self.up = nn.Linear(16, base.out_features, **like)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))  # type: ignore[no-any-return]


class DiffusionBlock(nn.Module):
    """A transformer's layer over a picture's patches, scaled and shifted by the time step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 2 * width)
        self.layer = nn.TransformerEncoderLayer(
            width, width // 64, 4 * width, 0.0, batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.modulation(x[:, :1]).tanh().chunk(2, -1)
        return self.layer(x * (1 + scale) + shift)  # type: ignore[no-any-return]


def make_model(job: str, sizes: Sizes) -> Any:
    if job == "diffusion":
        return nn.Sequential(*(DiffusionBlock(sizes.width) for _ in range(sizes.layers))).eval()
    config: Any = transformers.LlamaConfig(
        vocab_size=8 * sizes.width,
        hidden_size=sizes.width,
        intermediate_size=3 * sizes.width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.width // 64,
        use_cache=False,
    )
    model: Any = transformers.LlamaForCausalLM(config)
    if job == "LoRA":
        for layer in model.requires_grad_(False).model.layers:
            attention = layer.self_attn
            attention.q_proj, attention.v_proj = map(LowRank, (attention.q_proj, attention.v_proj))
    return model.train(job != "prefill")


def make_step(job: str, model: Any, sizes: Sizes, device: str, way: str) -> Callable[[], Tensor]:
    ids = torch.randint(8 * sizes.width, (4, sizes.tokens), device=device)
    if job == "prefill":
        return torch.no_grad()(lambda: model(ids, logits_to_keep=1).logits)
    if job == "diffusion":
        patches = torch.randn(4, sizes.tokens, sizes.width, device=device)
        return torch.no_grad()(lambda: model(patches)[:, 0].clone())
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    saving: Any = torch.autograd.graph.save_on_cpu if way == SAVE_ON_CPU else contextlib.nullcontext

    def step() -> Tensor:
        with saving(True):
            loss: Tensor = model(ids, labels=ids).loss
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


class Outcome(NamedTuple):
    peak_bytes: int
    weight_bytes: int
    seconds: float
    digest: int


def measure(job: str, way: str, sizes: Sizes, device: str, budget: Any = None) -> Outcome:
    gc.collect()
    torch.accelerator.empty_cache()
    torch.manual_seed(0)
    with torch.device(device):
        model = make_model(job, sizes)
    weight_bytes = sum(each.nbytes for each in model.parameters())
    if way == CHECKPOINTING:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    elif way == ACCELERATE:
        from accelerate import cpu_offload

        # The attention layer reads its projection's weight without calling it.
        cpu_offload(model.cpu(), torch.device(device), preload_module_classes=["DiffusionBlock"])
    elif budget:
        memstow.fit(model, budget=budget)
    torch.manual_seed(1)
    step, seconds, digest = make_step(job, model, sizes, device, way), [], 0
    torch.accelerator.reset_peak_memory_stats()
    for _ in range(WARM_STEPS + TIMED_STEPS):
        torch.accelerator.synchronize()
        start = time.perf_counter()
        result = step()
        torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - start)
        digest = zlib.crc32(result.cpu().numpy().tobytes(), digest)
    peak_bytes = torch.accelerator.max_memory_allocated()
    memstow.unfit(model)
    return Outcome(peak_bytes, weight_bytes, median(seconds[WARM_STEPS:]), digest)


def rows_of(job: str, sizes: Sizes, device: str) -> Iterator[list[str]]:
    is_training = job in ("training", "LoRA")
    peers = (CHECKPOINTING, SAVE_ON_CPU) if is_training else (ACCELERATE,)
    outcomes = {way: measure(job, way, sizes, device) for way in (PLAIN, *peers)}
    plain = outcomes[PLAIN]
    # Some kernels add in any order, and then not even the plain job repeats its bits.
    is_repeatable = measure(job, PLAIN, sizes, device).digest == plain.digest
    budgets: dict[str, Any] = {"auto": "auto"}
    if is_training:
        budgets["checkpointing's peak"] = outcomes[CHECKPOINTING].peak_bytes
    budgets["a third of the weights"] = plain.weight_bytes // 3
    for name, budget in budgets.items():
        try:
            outcomes[f"memstow, {name}"] = measure(job, "", sizes, device, budget)
        except memstow.BudgetError as error:
            yield [job, f"memstow, {name}", f"needs {(error.least_bytes or 0) / MiB:,.0f}", "", ""]
    for way, outcome in outcomes.items():
        bits = "same" if outcome.digest == plain.digest else "DIFFER" if is_repeatable else "vary"
        ratio = outcome.seconds / plain.seconds
        yield [job, way, f"{outcome.peak_bytes / MiB:,.0f}", f"{ratio:.2f}", bits]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_offload", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if not torch.accelerator.is_available():
        raise SystemExit("PyTorch sees no GPU")
    # The plain job takes about half of a GPU of 24 GiB, or of 80.
    is_large = not options.small and torch.cuda.mem_get_info()[1] > 64 * 2**30
    sizes = Sizes(64, 6, 8) if options.small else Sizes(2048 if is_large else 1024, 20, 512)
    name = getattr(torch.get_device_module(options.device), "get_device_name", lambda: "Simulated")
    print(f"{name()}, torch {torch.__version__}, float32, {sizes}", flush=True)
    jobs = "training", "LoRA", "prefill", "diffusion"
    rows = [row for job in jobs for row in rows_of(job, sizes, options.device)]
    print(table("Warm steps", ["Job", "Way", "Peak, MiB", "Time, plain = 1", "Bits"], rows))


if __name__ == "__main__":
    main()
