"""Feeds a long prompt to one of transformers' language models in pieces, through its own cache."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memstow._text import words
from memstow.torch._tensors import is_plain

_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": 0}
_OTHERS = words("attention_mask cache labels logits_to_keep past_key_values return_dict use_cache")
_ATTENTION_LAYERS = words("full_attention sliding_attention")
# These choose their frequencies by the length of the text so far.
_LENGTH_DEPENDENT_ROPES = ("dynamic", "longrope")
_LEAST_TOKENS = 16


class Prompt(NamedTuple):
    """A call that can be made in pieces, and an estimate of the memory that it takes."""

    arguments: dict[str, Any]
    length: int
    fixed_bytes: int
    """The cache and the hidden states, which are as large however long the pieces are."""
    bytes_per_token: int

    @property
    def keeps_all(self) -> bool:
        """Whether the call wants logits for every token, and not for the last alone."""
        return not self.arguments.get("logits_to_keep")

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + _LEAST_TOKENS * self.bytes_per_token

    def piece_length(self, room: int) -> int:
        """The length of the fewest equal pieces that fit."""
        most = max(_LEAST_TOKENS, (room - self.fixed_bytes) // self.bytes_per_token)
        return -(-self.length // -(-self.length // most))


def prompt_in(model: nn.Module, args: Any, kwargs: Any) -> Prompt | None:
    """None unless each token is known to depend on the earlier ones through the cache alone."""
    if (
        torch.is_grad_enabled()
        or model.training
        or len(args) > 1
        or not hasattr(model, "can_generate")
    ):
        return None
    given = {name: each for name, each in kwargs.items() if each is not None}
    given |= {"input_ids": args[0]} if args else {}
    tokens, mask = given.get("input_ids", given.get("inputs_embeds")), given.get("attention_mask")
    if not is_plain(tokens) or tokens.dim() < 2 or tokens.shape[1] <= _LEAST_TOKENS:
        return None
    unknown = (
        each for name, each in given.items() if name not in _BY_TOKEN and name not in _OTHERS
    )
    cache, kept = given.get(_cache_name(given)), given.get("logits_to_keep", 0)
    plain_cache = getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
    if any(each is not False for each in unknown) or type(kept) is not int or kept not in (0, 1):
        return None
    if kept and "labels" in given:
        return None
    if (cache is not None and type(cache) is not plain_cache) or not _is_causal(model, given):
        return None
    batch, length = tokens.shape[:2]
    total = length + (0 if cache is None else int(cache.get_seq_length()))
    if mask is not None and (not is_plain(mask) or mask.shape != (batch, total)):
        return None
    if any(given[name].shape[dim] != length for name, dim in _BY_TOKEN.items() if name in given):
        return None
    return Prompt(given, length, *_estimate(model, batch, length, total, keeps_all=not kept))


def _cache_name(fields: Mapping[str, Any]) -> str:
    """Versions of transformers differ in what they call the cache."""
    return "cache" if "cache" in fields else "past_key_values"


def _is_causal(model: Any, given: dict[str, Any]) -> bool:
    config = model.config
    flags = [each.is_causal for each in model.modules() if hasattr(each, "is_causal")]
    rope = str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
    return bool(
        model.can_generate()
        and flags
        and all(flag is True for flag in (*flags, getattr(config, "is_causal", True)))
        and all(
            hasattr(config, name) for name in ("hidden_size", "num_attention_heads", "vocab_size")
        )
        and given.get("use_cache", getattr(config, "use_cache", False))
        and given.get("return_dict", config.return_dict)
        and not (
            config.is_encoder_decoder or config.output_hidden_states or config.output_attentions
        )
        and not (
            getattr(model, "_is_stateful", False) or getattr(config, "output_router_logits", False)
        )
        and not (model._forward_hooks or model._forward_pre_hooks)
        and _ATTENTION_LAYERS.issuperset(getattr(config, "layer_types", None) or ())
        and not any(kind in rope for kind in _LENGTH_DEPENDENT_ROPES)
    )


def _estimate(
    model: Any, batch: int, length: int, total: int, *, keeps_all: bool
) -> tuple[int, int]:
    config, size = model.config, model.dtype.itemsize
    heads, width = config.num_attention_heads, config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // heads
    cached_width = 2 * head_width * (getattr(config, "num_key_value_heads", None) or heads)
    # One layer's keys and values are copied as they grow, and again for each head that shares them.
    cached = length * config.num_hidden_layers * cached_width + total * (
        cached_width + 2 * heads * head_width
    )
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    inner = (
        max(p.shape)
        for p in model.parameters()
        if p.dim() > 1 and id(p) not in tables and config.vocab_size not in p.shape
    )
    # Only eager attention makes the scores. The others take a mask, as booleans and as numbers.
    scores = 3 * 4 * heads if config._attn_implementation == "eager" else 2 + 2 * size
    per_token = size * (4 * max(inner, default=width) + 8 * width) + total * scores
    return batch * size * (cached + 2 * length * width * keeps_all), batch * per_token


def in_pieces(prompt: Prompt, piece_length: int, call: Callable[[dict[str, Any]], Any]) -> Any:
    """Returns what one call on the whole prompt would.

    `call` takes named arguments. It runs the decoder if the prompt keeps all, and else the model.
    """
    given, output = prompt.arguments, None
    cache: dict[str, Any] = {}
    states = None
    for start in range(0, prompt.length, piece_length):
        count = min(piece_length, prompt.length - start)
        piece = given | cache
        piece |= {n: given[n].narrow(d, start, count) for n, d in _BY_TOKEN.items() if n in given}
        if isinstance(mask := given.get("attention_mask"), Tensor):
            piece["attention_mask"] = mask[:, : mask.shape[1] - prompt.length + start + count]
        del output
        output = call(piece)
        cache = (
            {_cache_name(output): output[_cache_name(output)]}
            if _cache_name(given) not in given
            else {}
        )
        if prompt.keeps_all:
            part = output.last_hidden_state
            if states is None:
                states = part.new_empty((len(part), prompt.length, part.shape[2]))
            states[:, start : start + count] = part
            output.last_hidden_state = states
    return output


@contextlib.contextmanager
def decoder_in_pieces(model: Any, piece_length: int, note: Callable[[], None]) -> Iterator[None]:
    """Runs the layers before the last projection in pieces, and calls `note` if that happens.

    The projection then sees all tokens at once, so it can be put off and share a loss's slices.
    """
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model.base_model
    if decoder is model or not isinstance(decoder, nn.Module) or "forward" in vars(decoder):
        yield
        return
    whole = decoder.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if (prompt := prompt_in(model, args, kwargs)) is None or not prompt.keeps_all:
            return whole(*args, **kwargs)
        note()
        return in_pieces(prompt, piece_length, lambda piece: whole(**piece))

    vars(decoder)["forward"] = forward
    try:
        yield
    finally:
        vars(decoder).pop("forward", None)
