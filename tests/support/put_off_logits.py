"""Small logits of both kinds that `fit` puts off, or their plain twins, each with its leaves."""

import torch
from torch import nn

from memstow.torch._fit.inexact import lazy_logits
from memstow.torch._fit.loss import lazy_floats

CLASSES = 7


class Host:
    def rows_per_slice(self, rows, classes, step_count, fixed_bytes):
        return 5


def projected(is_put_off):
    layer, hidden = nn.Linear(2, CLASSES).double(), torch.randn(3, 4, 2).double().requires_grad_()
    # A layer's own result is a view, and PyTorch crashes on some late hooks of those.
    logits = lazy_logits.put_off(layer, hidden, Host()) if is_put_off else layer(hidden).clone()
    return logits, [hidden, *layer.parameters()]


def converted(is_put_off):
    halves = torch.randn(3, 4, CLASSES).bfloat16().requires_grad_()
    return lazy_floats.put_off(halves) if is_put_off else halves.float(), [halves]
