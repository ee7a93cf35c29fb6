"""Compares results to the last bit, which `==` does not do for signed zeros and NaNs."""

import torch


def assert_same_bits(actual, expected, place="result"):
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same_bits(*pair, f"{place}[{index}]")
    elif isinstance(expected, torch.Tensor):
        assert actual is not None, place
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), place
        assert torch.equal(bytes_of(actual), bytes_of(expected)), place
    else:
        assert actual is expected or actual == expected, place


def bytes_of(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    if dense.is_floating_point():
        # Which of two NaNs an op passes on is up to the compiler that built it.
        dense = torch.where(dense.isnan(), torch.nan, dense)
    return torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten()).view(torch.uint8)
