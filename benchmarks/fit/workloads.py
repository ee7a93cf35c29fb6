"""Training loops with random weights and data. Each turn passes through all of a loop's shapes."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import memstow

PLAIN, CHECKPOINTING, FIT, BACKEND = "plain", "checkpointing", "fit", "backend"


class Workload(NamedTuple):
    make: Callable[[], Any]
    loss: Callable[[Any, int, str], Tensor]
    """Takes the model, one of `sizes`, and the device."""
    sizes: tuple[int, ...]
    blocks: Callable[[Any], list[nn.Module]] | None = None
    """What a user would checkpoint by hand, where transformers has no switch for it."""


def _language_loss(batch: int, model: Any, length: int, device: str) -> Tensor:
    # A GPU needs larger batches to be busy.
    rows = batch * (1 if device == "cpu" else 8)
    tokens = torch.randint(3, model.config.vocab_size, (rows, length), device=device)
    return model(input_ids=tokens, labels=tokens).loss  # type: ignore[no-any-return]


def _smollm2() -> Any:
    """The shape of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def _narrow() -> Any:
    """Its ops are so small that the host's time is all that counts, as it is on a fast GPU."""
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=32,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _experts() -> Any:
    config = transformers.MixtralConfig(
        vocab_size=8000,
        hidden_size=192,
        intermediate_size=384,
        num_hidden_layers=8,
        num_attention_heads=6,
        num_key_value_heads=2,
        num_local_experts=8,
        output_router_logits=True,
    )
    return transformers.MixtralForCausalLM(config)


def _t5() -> Any:
    config = transformers.T5Config(
        vocab_size=8000, d_model=256, d_kv=32, d_ff=1024, num_layers=4, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def _resnet() -> Any:
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))


def _image_loss(model: Any, width: int, device: str) -> Tensor:
    batch = 8 if device == "cpu" else 128
    logits = model(torch.randn(batch, 3, 192, width, device=device)).logits
    return functional.cross_entropy(logits, torch.randint(1000, (batch,), device=device))


class _Mixer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.mix = (
            nn.LayerNorm(width),
            nn.Conv1d(width, width, 7, padding=3, groups=width),
        )
        self.gate, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.gate(self.norm(self.mix(x.mT).mT)).chunk(2, -1)
        return functional.dropout(self.down(value * functional.silu(gate)), 0.1, self.training)


class _Tagger(nn.Module):
    """A hand-written model, whose blocks are attributes and are called twice."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(4000, 256), nn.Linear(256, 4000)
        self.first, self.second, self.third, self.fourth = (_Mixer(256) for _ in range(4))

    def blocks(self) -> list[nn.Module]:
        return [self.first, self.second, self.third, self.fourth]

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in 2 * self.blocks():
            x = x + block(x)
        return self.head(x)  # type: ignore[no-any-return]


def _tagging_loss(model: Any, length: int, device: str) -> Tensor:
    tokens = torch.randint(4000, (8 if device == "cpu" else 128, length), device=device)
    return functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())


SMOLLM2, TINY_OPS = "SmolLM2-135M", "Tiny ops"
WORKLOADS = {
    SMOLLM2: Workload(_smollm2, partial(_language_loss, 2), (512,)),
    "Mixture of experts": Workload(_experts, partial(_language_loss, 4), (256, 160, 384)),
    "Encoder-decoder": Workload(_t5, partial(_language_loss, 4), (128, 80, 192)),
    "ResNet-50": Workload(
        _resnet,
        _image_loss,
        (160, 128, 224),
        lambda model: [layer for stage in model.resnet.encoder.stages for layer in stage.layers],
    ),
    "Hand-written": Workload(_Tagger, _tagging_loss, (256, 160, 384), _Tagger.blocks),
    TINY_OPS: Workload(_narrow, partial(_language_loss, 2), (32,) * 20),
}


def _apply(method: str, workload: Workload, model: Any, optimizer: torch.optim.Optimizer) -> Any:
    """`method` is one of the four names above, which may be followed by a comma and a budget.

    For `fit`, any words after another comma turn off offloading.
    """
    kind, _, budget = method.partition(", ")
    if kind == FIT:
        budget, _, is_alone = budget.partition(", ")
        return memstow.fit(model, optimizer, budget=budget, offload=None if is_alone else "auto")
    if kind == BACKEND:
        options: dict[str, Any] = {"budget": budget, "cache": False}
        return torch.compile(model, backend="memstow", dynamic=False, options=options)
    if kind == CHECKPOINTING and workload.blocks is None:
        model.gradient_checkpointing_enable()
    elif kind == CHECKPOINTING and workload.blocks:
        for block in workload.blocks(model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def load_turn(name: str, method: str, device: str) -> Callable[[int], dict[str, object]]:
    """Trains with fused AdamW and clipping. The digest of a turn covers the losses and weights."""
    transformers.logging.set_verbosity_error()
    is_gpu = device == "cuda"
    torch.use_deterministic_algorithms(is_gpu)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # If threads race to make MKL's first vector call, one can get a less exact kernel.
    torch.ones(1).sqrt()
    torch.manual_seed(0)
    workload = WORKLOADS[name]
    model = workload.make().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    trained = _apply(method, workload, model, optimizer)

    def turn(_: int) -> dict[str, object]:
        (torch.cuda.reset_peak_memory_stats if is_gpu else memstow.reset_peak)()
        digest, seconds = hashlib.sha256(), []
        for size in workload.sizes:
            start = time.perf_counter()
            loss = workload.loss(trained, size, device)
            torch.autograd.backward(loss)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(device).synchronize()
            seconds.append(time.perf_counter() - start)
            digest.update(repr(loss.item()).encode())
        peak = torch.cuda.max_memory_allocated() if is_gpu else memstow.stats().peak_live_bytes
        for parameter in model.parameters():
            digest.update(
                repr(parameter.detach().view(torch.int32).sum(dtype=torch.int32)).encode()
            )
        return {
            "seconds": sum(seconds),
            "first_seconds": seconds[0],
            "live_peak": peak,
            "digest": digest.hexdigest(),
        }

    return turn
