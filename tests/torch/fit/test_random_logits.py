"""Whatever a program does with logits that are put off, it gets the plain values and gradients."""

import random

import pytest
import torch
from torch.nn import functional

from put_off_logits import converted, projected


class Tripling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class HalvingInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(0.5)

    backward = staticmethod(lambda ctx, gradient: gradient / 4)


def without_gradient(step):
    return lambda x, y: torch.no_grad()(step)(x, y)


def rows_of(x):
    return torch.arange(x.shape[:-1].numel()).view(x.shape[:-1])


DERIVING = [
    lambda x, y: x[1:],
    lambda x, y: x[..., :-1, :],
    lambda x, y: x[-1],
    lambda x, y: x[..., 1:],
    lambda x, y: x.transpose(0, -2),
    lambda x, y: x.transpose(0, -1),
    lambda x, y: x.reshape(-1, x.shape[-1]),
    lambda x, y: x.view(-1).view(x.shape),
    lambda x, y: x[None].expand(2, *x.shape),
    lambda x, y: x.chunk(2)[0],
    lambda x, y: x.contiguous(),
    lambda x, y: x.clone(),
    lambda x, y: x.detach(),
    lambda x, y: x.data,
    lambda x, y: x.detach().requires_grad_(),
    lambda x, y: x[rows_of(x) % 3 > 0],
    lambda x, y: x[torch.tensor([0, -1, 0])],
    lambda x, y: x / 0.7,
    lambda x, y: x * y if x.shape == y.shape else x.tanh(),
    lambda x, y: x.log_softmax(-1),
    lambda x, y: x.softmax(-1),
    lambda x, y: x.logsumexp(-1),
    lambda x, y: x.to(x.dtype),
    lambda x, y: x.cumsum(0),
    lambda x, y: Tripling.apply(x),
    lambda x, y: Reversing.apply(x),
    without_gradient(lambda x, y: x + 1),
    without_gradient(lambda x, y: x.clone()),
]
WRITING = [
    lambda x, y: x.mul_(2),
    lambda x, y: x.__itruediv__(0.7),
    lambda x, y: x.add_(1),
    lambda x, y: x.mul_(torch.linspace(1, 2, x.shape[-1], dtype=x.dtype)),
    lambda x, y: x.__setitem__(0, 0.5),
    lambda x, y: x.unsqueeze_(0),
    lambda x, y: HalvingInPlace.apply(x),
    without_gradient(lambda x, y: x.mul_(2)),
]
LOSSES = [
    lambda x: x.sum(-1).square().mean(),
    lambda x: (x + 1).logsumexp(-1).mean(),
    lambda x: functional.cross_entropy(x.movedim(-1, 1), rows_of(x) % x.shape[-1]),
    lambda x: x.cumsum(-1).square().mean(),
    lambda x: x.sum() * sum(x.flatten().tolist()),
]


def run(seed, make_logits):
    """Returns all that a random program has seen."""
    choice = random.Random(seed)
    torch.manual_seed(seed)
    logits, leaves = make_logits()
    tensors, retained, loss = [logits], [], 0
    for _ in range(choice.randint(3, 10)):
        x, y, kind = choice.choice(tensors), choice.choice(tensors), choice.random()
        if kind < 0.4 and x.dim() > 1 and min(x.shape) > 1:
            tensors.append(choice.choice(DERIVING)(x, y))
        elif kind < 0.6:
            result = choice.choice(WRITING)(x, y)
            assert result is x or result is None
        elif kind < 0.85 and x.dim() > 1:
            loss = loss + choice.choice(LOSSES)(x)
        elif x.requires_grad and x.grad_fn is not None:
            if choice.random() < 0.5:
                x.register_hook(lambda gradient: None if gradient is None else gradient.sin())
            else:
                x.retain_grad()
                retained.append(x)
    loss = loss + LOSSES[0](tensors[-1]) + LOSSES[0](logits)
    if seed % 4 == 0 and (asked := [each for each in tensors if each.requires_grad]):
        found = torch.autograd.grad(loss, asked, allow_unused=True, create_graph=True)
        loss = loss + sum(each.square().sum() for each in found if each is not None)
    loss.backward()
    seen = [loss, *(each.grad for each in (*leaves, *retained))]
    return seen + [each.detach().cumsum(0) for each in tensors]


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize(("make_logits", "tolerance"), [(projected, 1e-9), (converted, 0)])
def test_random_programs(make_logits, tolerance):
    compared = 0
    for seed in range(600):
        try:
            expected = run(seed, lambda: make_logits(False))
        except RuntimeError:
            continue  # PyTorch refuses this program, as for a write to a tensor that it has saved.
        actual = run(seed, lambda: make_logits(True))
        torch.testing.assert_close(
            actual,
            expected,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, n=seed: f"{n}: {text}",
        )
        compared += 1
    assert compared > 300
