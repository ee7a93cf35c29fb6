"""The private names of PyTorch's that `fit` and the report rely on still mean what they did."""

import ctypes

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from memstow.torch import _internals


def test_transforms_are_noticed():
    seen = [_internals.is_transformed()]
    torch.func.grad(lambda x: seen.append(_internals.is_transformed()) or x)(torch.ones(()))
    with FlopCounterMode(display=False):
        seen.append(_internals.is_transformed())
    assert seen == [False, True, True]


def test_the_program_s_own_hooks_are_noticed():
    with torch.autograd.graph.save_on_cpu():
        assert _internals.has_saved_tensor_hooks()
    assert not _internals.has_saved_tensor_hooks()


@pytest.mark.parametrize("retains", [False, True])
def test_a_backward_pass_is_noticed(retains):
    seen, leaf = [], torch.ones((), requires_grad=True)
    leaf.register_hook(
        lambda _: seen.append((_internals.is_in_backward(), _internals.keeps_graph()))
    )
    leaf.sin().backward(retain_graph=retains)
    assert (seen, _internals.is_in_backward()) == ([(True, retains)], False)


def test_a_custom_function_is_told_from_no_grad():
    class Noting(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            seen.append(_internals.is_in_custom_function())
            return x + 1

    seen = []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(_internals.is_in_custom_function())
    Noting.apply(torch.ones(1))
    assert seen == [False, False, False, True]


def test_the_address_of_a_view_is_its_storage_s():
    tensor = torch.arange(7.0, 17.0)
    assert ctypes.c_float.from_address(_internals.address_of(tensor[3:])).value == 7


def test_subclasses_and_modes_hear_nothing_of_plain_tensors():
    class Deaf(torch.Tensor):
        __torch_function__ = classmethod(lambda *_: pytest.fail("It has heard of a call."))

    matrix = torch.ones(2, 2).as_subclass(Deaf)
    with FlopCounterMode(display=False) as counter, _internals.as_plain_tensors():
        assert type(matrix @ matrix) is torch.Tensor
    assert counter.get_total_flops() == 0


def test_views_are_noticed():
    tensor = torch.ones(4)
    for view in (tensor.detach, tensor.numpy, lambda: tensor[1:]):
        assert not _internals.shares_storage(tensor)
        held = view()
        assert _internals.shares_storage(tensor)
        del held


def test_a_function_that_is_never_compiled_sees_that_the_compiler_is_on():
    def inner():
        seen.append(bool(_internals.is_compiler_on()))

    def outer(x):
        torch._dynamo.graph_break()
        inner()
        return x + 1

    seen = []
    _internals.never_compile(inner, nor_its_callees=False)
    inner()
    torch.compile(outer, backend="eager")(torch.ones(1))
    assert seen == [False, True]
