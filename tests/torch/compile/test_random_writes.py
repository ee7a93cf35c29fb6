"""Seeded programs that write to their inputs through views, and read old and new values between."""

import os
import random

import pytest
import torch

from harness import assert_as_eager

pytestmark = pytest.mark.hooked

# Each gives a 4 x 4 part of a 4 x 4 x 4 tensor.
PARTS = [
    lambda x, i: x[i],
    lambda x, i: x[:, i],
    lambda x, i: x[i].T,
    lambda x, i: x.view(16, 4)[i : i + 4],
    lambda x, i: x.flatten()[i : i + 16].view(4, 4),
    lambda x, i: x.permute(2, 0, 1)[i],
    lambda x, i: x.unbind(1)[i],
    lambda x, i: x.diagonal(0, 0, 1),
    lambda x, i: x.view(8, 8)[i : i + 4, ::2],
]
ORDER = torch.tensor([2, 0, 3, 1])


@torch.library.custom_op("tests::add_into", mutates_args=("part",))
def add_into(part: torch.Tensor, other: torch.Tensor) -> None:
    part += other


WRITES = [
    lambda part, other: part.copy_(other),
    lambda part, other: part.add_(other).mul_(2),
    lambda part, other: part.copy_(part * 2 + other),
    lambda part, other: part.copy_(part.T - 1),
    lambda part, other: part.index_copy_(0, ORDER, other),
    lambda part, other: part[1:3].T.masked_fill_(other[:, :2] > 0, 3),
    lambda part, other: part.index_put_((ORDER[:2],), other[:2]),
    add_into,
]


def random_program(rng):
    steps = [
        (rng.choice([None, *WRITES, *WRITES]), rng.choice(PARTS), *map(rng.randrange, (2, 4, 99)))
        for _ in range(rng.randint(2, 6))
    ]
    returned = rng.sample(range(99), 2)

    def program(first, second, start):
        values = [start]
        for write, part_of, which, index, pick in steps:
            part, other = part_of((first, second)[which], index), values[pick % len(values)]
            if write is not None:
                write(part, other)
            if write is None or pick % 3 == 0:
                values.append(part * 3 if pick % 2 else part.clone())
        return [values[pick % len(values)] + 1 for pick in returned], values[-1]

    return program


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_PROGRAMS", "30"))))
def test_writes_and_reads_are_as_in_eager(seed):
    program = random_program(random.Random(seed))

    def scenario(wrap):
        first, second, start = torch.randn(4, 4, 4), torch.randn(4, 4, 4), torch.randn(4, 4)
        return wrap(program)(first, second, start), first, second

    assert_as_eager(scenario, ["min" if seed % 2 else None], fullgraph=True)
