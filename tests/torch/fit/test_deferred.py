"""PyTorch's less usual ways to get at a tensor all give the plain values for a deferred one."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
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


def read_after_a_checkpoint(x):
    found = checkpoint(lambda y: y.logsumexp(-1).sin(), x, use_reentrant=False)
    return found * x[0, 0, 0].item()


def scaled_again_and_again(x):
    for step in range(500):
        x[:, step % 4].div_(1.001)
    return x.logsumexp(-1)


def scaled_where_rows_repeat(x):
    x.detach().unfold(1, 2, 1).transpose(-1, -2).mul_(2)
    return x.sum(-1)


def with_a_tangent(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(x * forward_ad.make_dual(like(x), like(x) + 2)).tangent


def with_batched_gradients(x):
    sums = x.logsumexp(-1)
    slopes = torch.randn(2, *sums.shape, dtype=x.dtype)
    first = max((each.variable for each in leaves_of(sums.grad_fn)), key=torch.numel)
    return torch.autograd.grad(sums, first, slopes, is_grads_batched=True)[0].sum(0)


def leaves_of(node):
    if hasattr(node, "variable"):
        yield node
    for each, _ in node.next_functions:
        yield from leaves_of(each) if each else ()


def without_saved_tensor_hooks(x):
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        return x.logsumexp(-1)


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
    "read_after_checkpoint": read_after_a_checkpoint,
    "max_with_tensor": lambda x: torch.max(x, torch.tensor(-1.0)) + torch.min(x, x / 2),
    "scaled_often": scaled_again_and_again,
    "rows_repeat": scaled_where_rows_repeat,
    "tangent": with_a_tangent,
    "batched_gradients": with_batched_gradients,
    "no_hooks": without_saved_tensor_hooks,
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


def test_integers_cannot_be_scaled_by_a_fraction():
    with pytest.raises(RuntimeError, match="can't be cast"):
        projected(True)[0].detach().to(torch.int64).mul_(0.5)


@pytest.mark.parametrize("make_logits", [projected, converted])
def test_threads_may_read_at_once(make_logits):
    uses = [lambda x: x.cumsum(0), lambda x: x[1:].exp().sum(-1), lambda x: x.clone()[0] + 1] * 2
    with ThreadPoolExecutor(len(uses)) as pool:
        for seed in range(100):
            torch.manual_seed(seed)
            plain = make_logits(False)[0]
            torch.manual_seed(seed)
            logits = make_logits(True)[0]
            futures = [pool.submit(use, logits) for use in uses]
            actual = [each.result().cumsum(0) for each in futures]
            torch.testing.assert_close(actual, [use(plain).cumsum(0) for use in uses])
