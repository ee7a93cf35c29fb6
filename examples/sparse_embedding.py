"""An op written on memstow: an embedding whose weight and gradient store only some rows.

A row that is not stored reads as zeros. All scratch, down to the four bytes of the index check's
flag, comes from the workspace, so an error has nothing to leak.

    python examples/sparse_embedding.py
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import memstow


class RowSparse(NamedTuple):
    """`values[i]` is row `rows[i]` of a matrix with `row_count` rows. `rows` ascends."""

    rows: Tensor
    values: Tensor
    row_count: int

    def to_dense(self) -> Tensor:
        dense = self.values.new_zeros(self.row_count, self.values.shape[1])
        return dense.index_copy_(0, self.rows, self.values)


@contextlib.contextmanager
def scratch(*layouts: tuple[tuple[int, ...], torch.dtype]) -> Iterator[list[Tensor]]:
    """Borrows one workspace, and yields a tensor in it for each (shape, dtype)."""
    offsets = [0]
    for shape, dtype in layouts:
        offsets.append(offsets[-1] + math.ceil(math.prod(shape) * dtype.itemsize / 64) * 64)
    with memstow.workspace(offsets[-1]) as block:
        views = [block.view(at, *layout) for at, layout in zip(offsets, layouts, strict=False)]
        yield [from_dlpack(view) for view in views]


def check_indices(indices: Tensor, row_count: int) -> None:
    """Raises IndexError for an index that is out of range.

    As a GPU kernel would, it reduces to one flag, and looks for the culprit only if that is set.
    """
    count = (len(indices),)
    with scratch(((), torch.int32), (count, indices.dtype)) as (flag, wrong):
        highest = min(row_count - 1, torch.iinfo(indices.dtype).max)
        torch.clamp(indices, 0, highest, out=wrong).ne_(indices)
        torch.sum(wrong, 0, dtype=torch.int32, out=flag)
        if flag.item() or (len(indices) and not row_count):
            position = int(wrong.argmax())
            raise IndexError(
                f"index {int(indices[position])} at position {position} is out of range for "
                f"{row_count} rows"
            )


def forward(indices: Tensor, weight: RowSparse) -> Tensor:
    flat, width = indices.reshape(-1), weight.values.shape[1]
    check_indices(flat, weight.row_count)
    if len(weight.rows) == 0:
        return weight.values.new_zeros(*indices.shape, width)
    count = (len(flat),)
    with scratch((count, torch.int64), (count, weight.rows.dtype), (count, torch.bool)) as tensors:
        places, found, is_missing = tensors
        torch.searchsorted(weight.rows, flat, out=places).clamp_(max=len(weight.rows) - 1)
        torch.ne(torch.index_select(weight.rows, 0, places, out=found), flat, out=is_missing)
        output = weight.values.index_select(0, places).masked_fill_(is_missing[:, None], 0)
    return output.view(*indices.shape, width)


def backward(indices: Tensor, output_gradient: Tensor, row_count: int) -> RowSparse:
    """The weight's gradient, which stores the rows that were looked up."""
    flat, width = indices.reshape(-1), output_gradient.shape[-1]
    check_indices(flat, row_count)
    count = (len(flat),)
    with scratch((count, flat.dtype), (count, torch.int64)) as (ordered, places):
        torch.sort(flat, out=(ordered, places))
        rows = torch.unique_consecutive(ordered).long()
        torch.searchsorted(rows, flat, out=places)
        values = output_gradient.new_zeros(len(rows), width)
        values.index_add_(0, places, output_gradient.reshape(len(flat), width))
    return RowSparse(rows, values, row_count)


def main() -> None:
    weight = RowSparse(torch.tensor([1, 4, 7]), torch.randn(3, 5), row_count=10)
    indices = torch.tensor([[4, 0], [7, 4]])
    dense = weight.to_dense().requires_grad_()
    expected = torch.nn.functional.embedding(indices, dense)
    gradient = torch.randn_like(expected)
    torch.autograd.backward(expected, gradient)
    with memstow.no_leaks():
        torch.testing.assert_close(forward(indices, weight), expected)
        torch.testing.assert_close(backward(indices, gradient, 10).to_dense(), dense.grad)
        try:
            forward(torch.tensor([3, 10]), weight)
        except IndexError as error:
            print(f"refused: {error}")
    print("it equals torch.nn.functional.embedding, and leaked nothing")


if __name__ == "__main__":
    main()
