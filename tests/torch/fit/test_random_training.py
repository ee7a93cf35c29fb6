"""Random programs under random budgets end with the plain run's tensors and Python state."""

import ctypes
import operator
import random
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import memstow
from bits import assert_same_bits
from training import DEVICE, HAS_WRITE_BARRIER, Program, frozen, live_bytes, measured_device, randn

pytestmark = [pytest.mark.hooked, pytest.mark.devices("cpu", "sim")]
__all__ = ["measured_device"]

ROWS, WIDTH = 96, 48


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def raw_write(tensor):
    if DEVICE != "cuda":
        ctypes.c_float.from_address(tensor.data_ptr()).value += 0.25
    return tensor


class Statements(nn.Module):
    """Each statement takes the latest tensor and an earlier one, and gives a new latest one."""

    def __init__(self, seed):
        super().__init__()
        chance = random.Random(seed)
        names = sorted(name for name in vars(Statements) if name.startswith("do_"))
        self.lines = [
            (chance.choice(names), chance.random()) for _ in range(chance.randint(20, 60))
        ]
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("small", torch.zeros(WIDTH))
        self.register_buffer("large", torch.zeros(ROWS, WIDTH))
        self.generator, self.log = torch.Generator(DEVICE).manual_seed(seed), []

    def forward(self, x):
        earlier = [self.linears[0](x)]
        for name, pick in self.lines:
            self.linear = [self.linears[int(4 * pick)]]
            other = earlier[int(pick * len(earlier))]
            earlier = [*earlier[-3:], getattr(self, name)(earlier[-1], other).tanh().sin()]
        return earlier[-1]

    def do_linear(self, x, other):
        return self.linear[0](x) + other

    def do_norm(self, x, _):
        return self.norm(x).relu_()

    def do_views(self, x, other):
        left, right = x.t().chunk(2)
        return torch.cat([right * other.t()[::2], left.flip(0)]).t() * other[:1].expand_as(x)

    def do_write_in_place(self, x, other):
        return (x * 2).add_(other).mul_(0.5)

    def do_write_to_a_view(self, x, other):
        made = x + 1
        before = made * 2
        made[:, ::3] = other[:, ::3]
        made.t()[5].zero_()
        return made * before

    def do_fill_in_pieces(self, x, other):
        made = torch.empty_like(x)
        made[:40], made[40:] = x[:40], other[40:]
        return made * x

    def do_out(self, x, other):
        return x * torch.mul(x.detach(), other.detach(), out=x.new_empty(0))

    def do_write_to_a_saved_tensor(self, x, other):
        other.data.mul_(0.9)
        return x * other

    def do_write_to_a_weight(self, x, _):
        result = self.linear[0](x)
        self.linear[0].weight.data.mul_(0.99)
        return result

    def do_write_to_buffers(self, x, _):
        result = x + self.small + self.large
        self.small.lerp_(x.detach().mean(0), 0.5)
        self.large.copy_(result.detach())
        return result

    def do_dropout(self, x, _):
        return functional.rrelu(functional.dropout(x, 0.2), training=True)

    def do_draw(self, x, _):
        return x * torch.rand(x.shape, generator=self.generator, device=DEVICE) + torch.randn_like(
            x
        )

    def do_reseed(self, x, _):
        torch.manual_seed(len(self.log))
        return x * torch.bernoulli(x.detach().sigmoid())

    def do_python(self, x, _):
        self.log.append(random.random())
        return x * (1 + len(self.log) % 3) + self.log[-1]

    def do_read(self, x, other):
        self.log.append(x.sum().item())
        return x * other if self.log[-1] > 0 else x - other

    def do_index(self, x, other):
        return x[x[:, 0].argsort()].index_add(0, torch.arange(ROWS, device=DEVICE), other)

    def do_autocast(self, x, _):
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.linear[0](x).float()

    def do_thread(self, x, other):
        result = x + self.large
        (on_a_thread if HAS_WRITE_BARRIER else operator.call)(
            lambda: (self.large.add_(1), other.data.add_(0.1))
        )
        return result

    def do_raw_write_to_a_result(self, x, other):
        return raw_write(x * other) * x

    def do_raw_write_to_what_was_read(self, x, other):
        result = x + other + self.large
        raw_write(other), raw_write(self.large), raw_write(self.linear[0].bias)
        return result


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(seed):
    chance, logs = random.Random(seed), []
    passes, is_second_order = chance.choice([1, 1, 2]), chance.random() < 0.2

    def step(model, optimizer, _):
        x = randn(ROWS, WIDTH).requires_grad_()
        loss = model(x).square().mean()
        if is_second_order:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        for number in range(passes):
            loss.backward(retain_graph=number + 1 < passes)
        optimizer.step()
        optimizer.zero_grad()
        logs.append([list(model.log), frozen(model.generator.get_state())])

    program = Program(lambda: Statements(seed), None, step=step, steps=2)
    plain, expected = program.run(), logs[:]
    budget = live_bytes() + int(chance.uniform(0.2, 0.9) * (plain.peak_bytes - live_bytes()))
    for each in ("min", budget):
        logs.clear()
        with warnings.catch_warnings():
            # Each step takes its own path, and another thread's writes cannot wait for room.
            warnings.simplefilter("ignore", memstow.BudgetWarning)
            outcome = run_with_enough(program, each, logs)
        assert_same_bits(outcome.bits, plain.bits)
        assert logs == expected
        assert each != "min" or outcome.report.recomputed


def run_with_enough(program, budget, logs):
    while True:
        try:
            return program.run(budget)
        except memstow.BudgetError as error:
            assert error.least_bytes > budget  # noqa: PT017
            budget = error.least_bytes
            logs.clear()
