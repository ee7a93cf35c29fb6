"""PyTorch's less usual ways to get at a tensor all give the plain values for a deferred one."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from put_off_logits import converted, projected


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def like(x):
    return torch.zeros(x.shape, dtype=x.dtype)


def as_data_of_another(x):
    other = like(x)
    other.data = x
    return other


def given_other_data(x):
    x.data = like(x) + 2
    return x


def as_a_gradient(x):
    leaf = like(x).requires_grad_()
    leaf.grad = x.detach()
    leaf.backward(x.detach())
    return leaf.grad


def assigned(x):
    other = like(x)
    other[1:] = x[:-1]
    return other


def with_an_attribute(x):
    x.note = 3
    return x.cumsum(0) * x.note


def in_inference_mode(x):
    with torch.inference_mode():
        found = x[1:].reshape(-1, x.shape[-1]).softmax(-1).cumsum(0)
    return found.clone()


class Subclass(torch.Tensor):
    pass


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def wavy(x: torch.Tensor) -> torch.Tensor:
    return x.sin().sum(-1)


USES = {
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "copy": lambda x: copy.copy(x.detach()),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach()[1:])),
    "save": lambda x: saved_and_loaded(x.detach()),
    "numpy": lambda x: torch.from_numpy(x.detach()[1].numpy()),
    "asarray": lambda x: torch.tensor(np.asarray(x.detach())),
    "storage": lambda x: torch.tensor(x.untyped_storage().nbytes()),
    "text": lambda x: torch.tensor(list(str(x.detach()).encode())),
    "inference_mode": in_inference_mode,
    "func.grad": lambda x: torch.func.grad(lambda y: wavy(y).sum())(x),
    "vmap": lambda x: torch.vmap(wavy)(x),
    "beside_vmap": lambda x: torch.vmap(lambda y: y * x.softmax(-1))(torch.arange(2)),
    "beside_grad": lambda x: torch.func.grad(lambda y: wavy(y * x.exp()).sum())(like(x)),
    "jvp": lambda x: torch.func.jvp(wavy, (x,), (like(x) + 1,))[1],
    "compile": lambda x: torch.compile(wavy, backend="aot_eager")(x),
    "script": lambda x: torch.jit.script(wavy)(x),
    "trace": lambda x: torch.jit.trace(wavy, x, check_trace=False)(x),
    "checkpoint": lambda x: checkpoint(wavy, x, use_reentrant=False),
    "reentrant_checkpoint": lambda x: checkpoint(wavy, x, use_reentrant=True),
    "as_data": as_data_of_another,
    "given_data": given_other_data,
    "as_gradient": as_a_gradient,
    "attribute": with_an_attribute,
    "cpu": lambda x: x.cpu(),
    "saved": Saving.apply,
    "out": lambda x: torch.add(like(x), 1, out=x.detach()),
    "setitem": assigned,
    "Parameter": lambda x: nn.Parameter(x.detach()),
    "tensor": lambda x: torch.tensor(x),
    "as_tensor": lambda x: torch.as_tensor(x),
    "torch.asarray": lambda x: torch.asarray(x.detach()),
    "from_dlpack": lambda x: torch.from_dlpack(x.detach()),
    "as_subclass": lambda x: x.as_subclass(torch.Tensor),
    "as_own_subclass": lambda x: x.as_subclass(Subclass).cumsum(0).as_subclass(torch.Tensor),
    "Variable": lambda x: torch.autograd.Variable(x),
    "Tensor": lambda x: torch.Tensor(x),
    "new": lambda x: like(x).new(x.detach()),
    "set_": lambda x: like(x).set_(x.detach()),
    "nested": lambda x: torch.nested.as_nested_tensor(list(x)).to_padded_tensor(0),
    "sparse": lambda x: x.to_sparse().to_dense(),
    "complex": lambda x: torch.view_as_complex(x[..., :6].contiguous().view(-1, 2)).abs(),
    "other_dtype": lambda x: x.detach().view(torch.int32)[..., -1] >> 30,
    "share_memory": lambda x: x.detach().share_memory_(),
    "Categorical": lambda x: torch.distributions.Categorical(logits=x).entropy(),
}


def outcome(use, make_logits, is_put_off):
    torch.manual_seed(0)
    logits, leaves = make_logits(is_put_off)
    result = use(logits)
    if result.requires_grad:
        result.square().sum().backward()
    return [result.detach(), logits.detach(), *(each.grad for each in leaves)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make_logits", [projected, converted])
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_the_plain_result(use, make_logits):
    expected = outcome(USES[use], make_logits, False)
    torch.testing.assert_close(outcome(USES[use], make_logits, True), expected)


def test_cpp_that_takes_a_pointer_is_told_how_to_get_one():
    torch.manual_seed(0)
    logits = projected(True)[0].detach()
    with pytest.raises(RuntimeError, match="data_ptr"):
        torch.utils.dlpack.to_dlpack(logits)
    logits.data_ptr()
    torch.manual_seed(0)
    exported = torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits))
    torch.testing.assert_close(exported, projected(False)[0].detach())
