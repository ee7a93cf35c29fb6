"""What ATen's ops do to memory, known without PyTorch.

`make format` writes what their schemas say into _aten_effects.json. The lists here add the rest.
"""

import functools
import json
import math
from importlib.resources import files
from typing import NamedTuple

from memstow._text import words

# The results are views of the first input, though the schemas do not say so.
UNDECLARED_VIEWS = words("""
    _unsafe_view atleast_1d atleast_2d atleast_3d data lift unsafe_chunk unsafe_split
    unsafe_split_with_sizes
""")
# Given one operand and nothing to sum, these return a view of it.
REARRANGEMENTS = words("cartesian_prod einsum sum_to_size")
CONCATENATIONS = words("cat concat concatenate stack")
# Each result is a view of the input in the same position.
PAIRED_VIEWS = words("atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid")
# These return a view where the strides allow one, and otherwise a contiguous copy.
RESHAPES = words("flatten ravel reshape reshape_as")
# These return the input itself if it already has the type and layout asked for.
CONVERSIONS = words("""
    _autocast_to_full_precision _autocast_to_reduced_precision contiguous pin_memory resolve_conj
    resolve_neg to type_as
""")
# These return the input itself unless they are training.
DROPOUTS = words("alpha_dropout dropout feature_alpha_dropout feature_dropout")
# These look at shapes and types, and not at data.
METADATA_READERS = words("_assert_tensor_metadata sym_numel sym_size sym_storage_offset sym_stride")
# While training these update running statistics, though their names do not say so.
NORMS = words("""
    _batch_norm_impl_index _batch_norm_with_update _native_batch_norm_legit batch_norm
    cudnn_batch_norm instance_norm miopen_batch_norm native_batch_norm
""")
# Each element of the result needs only the same element of any input that is laid out like it.
POINTWISE = words("""
    abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or ceil clamp clamp_max clamp_min cos
    div elu erf exp floor gelu hardsigmoid hardswish hardtanh leaky_relu lerp log logical_and
    logical_not logical_or masked_fill maximum minimum mish mul neg pow reciprocal relu relu6 round
    rsqrt rsub sigmoid silu sin softplus sqrt square sub tanh where
""")
# These can work in place only on contiguous tensors, and only over the first input.
NORMALISING = words("""
    _log_softmax _native_batch_norm_legit_no_training _softmax batch_norm log_softmax softmax
""")
_RANDOM_WORDS = words("""
    bernoulli binomial cauchy dirichlet dropout exponential gamma geometric gumbel multinomial
    normal poisson rand randint randn random randperm rrelu uniform
""")

# The bytes per element, by the export archive's code for a dtype.
ELEMENT_BYTES = {
    **dict.fromkeys((1, 2, 12, 29, 30, 31, 32, 33), 1),
    **dict.fromkeys((3, 6, 13, 28), 2),
    **dict.fromkeys((4, 7, 9, 34), 4),
    **dict.fromkeys((5, 8, 10, 35), 8),
    11: 16,
}


def is_random(name: str) -> bool:
    return not _RANDOM_WORDS.isdisjoint(name.split("_"))


class Effects(NamedTuple):
    writes: list[str]
    """The names of the arguments that the op writes to."""
    aliases: list[str]
    """For each result, or list of results, the argument whose storage it may share, or ""."""


def effects_of(overload: str) -> Effects:
    """The effects of an op such as "max.dim_max"."""
    if found := _effects().get(overload):
        return found
    # An op that is newer than the table is judged by ATen's way of naming.
    name, _, variant = overload.partition(".")
    is_in_place = name.endswith("_") and not name.endswith("__")
    written = ["self"] if is_in_place else ["out"] if variant.endswith("out") else []
    return Effects(written, written)


@functools.cache
def _effects() -> dict[str, Effects]:
    rows = json.loads(files("memstow.formats").joinpath("_aten_effects.json").read_bytes())
    return {op: Effects(writes, aliases) for writes, aliases, ops in rows for op in ops.split()}


class TensorLayout(NamedTuple):
    dtype: int
    device: str
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """The strides, with 0 along an axis of length 1, where the stride means nothing."""
    offset: int

    def extent_bytes(self) -> int:
        """The bytes from the start of its storage to the end of its last element."""
        if 0 in self.sizes:
            return 0
        last = sum(
            (size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)
        )
        return (self.offset + last + 1) * ELEMENT_BYTES[self.dtype]

    def is_dense(self) -> bool:
        """Whether it covers the start of its storage with no gaps and no overlap."""
        return self.offset == 0 and self._is_packed(
            sorted(zip(self.strides, self.sizes, strict=True))
        )

    def is_contiguous(self) -> bool:
        return self._is_packed(list(zip(self.strides, self.sizes, strict=True))[::-1])

    @staticmethod
    def _is_packed(axes: list[tuple[int, int]]) -> bool:
        long_axes = [(stride, size) for stride, size in axes if size != 1]
        return all(
            stride == math.prod(size for _, size in long_axes[:inner])
            for inner, (stride, _) in enumerate(long_axes)
        )
