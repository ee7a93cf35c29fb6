"""Every op that may run in place, against its ordinary form, wherever the backend offers it."""

import itertools
import os
import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule

from bits import assert_same_bits
from harness import measured
from memstow.torch._compile.ir import kernels, ops
from memstow.torch._compile.ir.traced import TracedGraph
from memstow.torch._compile.passes import in_place
from memstow.torch._compile.translation.translator import translate

pytestmark = pytest.mark.hooked

aten = torch.ops.aten
SHAPE = (5, 19, 19)
ALL = "a tensor of the full shape"
INDEX = torch.tensor([3, 0, 3])
EVERYWHERE = torch.arange(5 * 19 * 19).reshape(SHAPE) % 5
MASK = EVERYWHERE < 2
CHANNELS = [torch.rand(19) + 0.5 for _ in range(4)]

# For the ops that are not pointwise.
ARGUMENTS = {
    aten._log_softmax.default: [(ALL, dim, False) for dim in (0, 2)],
    aten._log_softmax_backward_data.default: [(ALL, ALL, d, torch.float32) for d in (0, 2)],
    aten._native_batch_norm_legit.no_stats: [(ALL, *CHANNELS[:2], True, 0.1, 1e-5)],
    aten._native_batch_norm_legit_functional.default: [(ALL, *CHANNELS, True, 0.1, 1e-5)],
    aten._native_batch_norm_legit_no_training.default: [
        (ALL, *CHANNELS, 0.1, 1e-5),
        (ALL, None, None, *CHANNELS[2:], 0.1, 1e-5),
    ],
    aten._softmax.default: [(ALL, dim, False) for dim in (0, 2)],
    aten._softmax_backward_data.default: [(ALL, ALL, dim, torch.float32) for dim in (0, 2)],
    aten.clone.default: [(ALL,)],
    aten.copy.default: [(ALL, ALL)],
    aten.diagonal_scatter.default: [(ALL, torch.ones(5, 19), 0, 1, 2)],
    aten.index_add.default: [(ALL, 0, INDEX, torch.rand(3, 19, 19))],
    aten.index_copy.default: [(ALL, 0, INDEX[:2], torch.rand(2, 19, 19))],
    aten.index_fill.int_Scalar: [(ALL, 1, INDEX, 2)],
    aten.index_fill.int_Tensor: [(ALL, 1, INDEX, torch.tensor(2.0))],
    aten.index_put.default: [(ALL, [INDEX], torch.rand(19), True), (ALL, [MASK], torch.ones(()))],
    aten.index_put.hacked_twin: [(ALL, [INDEX], torch.rand(19), True)],
    aten.masked_fill.Scalar: [(ALL, MASK, 2), (ALL, MASK[0], 2)],
    aten.masked_fill.Tensor: [(ALL, MASK, torch.tensor(2.0))],
    aten.masked_scatter.default: [(ALL, MASK, ALL)],
    aten.scatter.reduce: [(ALL, 0, EVERYWHERE, ALL)],
    aten.scatter.value_reduce: [(ALL, 0, EVERYWHERE, 2)],
    aten.scatter.src: [(ALL, 0, EVERYWHERE[:1], ALL)],
    aten.scatter.value: [(ALL, 0, EVERYWHERE, 2)],
    aten.scatter_add.default: [(ALL, 0, EVERYWHERE, ALL)],
    aten.select_scatter.default: [(ALL, torch.rand(19, 19), 0, 1)],
    aten.slice_scatter.default: [(ALL, torch.rand(2, 19, 19), 0, 1, 5, 2), (ALL, ALL, 0)],
    aten.tril.default: [(ALL, 1)],
    aten.triu.default: [(ALL, -1)],
    aten.where.self: [(MASK, ALL, ALL), (MASK[0], ALL, ALL)],
    kernels.safe_softmax: [(ALL, dim) for dim in (0, 2)],
}
OPTIONS = {
    "approximate": ["none", "tanh"],
    "decimals": [1],
    "rounding_mode": ["floor", None],
    "is_result": [False, True],
    "self_is_result": [False],
}
LAYOUTS = [
    *[lambda tensor: tensor] * 3,
    lambda tensor: tensor.mT,
    lambda tensor: tensor.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    lambda tensor: tensor[0],
    lambda tensor: tensor[:, :1].expand(SHAPE),
    lambda tensor: tensor[0, 0, 0],
]
TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int32, torch.bool]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "3"))


def every_op():
    names = in_place.POINTWISE | in_place.UPDATES
    packets = [getattr(aten, name) for name in sorted(names)]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    # Older torch has named axes, which no traced graph does.
    overloads = [op for op in overloads if "dimname" not in str(op).lower()]
    tables = in_place.POINTWISE_OUT, in_place.SOFTMAXES, in_place.SCATTERS, in_place.SPECIAL
    found = [op for op in dict.fromkeys(itertools.chain(overloads, *tables)) if in_place.forms(op)]
    # This one takes a matrix and its labels, and has a test of its own.
    return [op for op in found if op is not kernels.cross_entropy_gradient]


def pick_arguments(op, chance):
    if op in ARGUMENTS:
        return list(chance.choice(ARGUMENTS[op])), {"reduce": "add"} if "reduce" in str(op) else {}
    args, kwargs = [], {}
    for argument in op._schema.arguments:
        if "Tensor" in str(argument.type):
            value = torch.tensor(2.0) if argument.name == "value" else ALL
        elif "bitwise" in op.__name__:
            value = 5
        else:
            value = chance.choice(OPTIONS.get(argument.name, [0.3, 0.3, 2]))
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return args, kwargs


def random_case(op, chance, common_type, is_simple):
    """Its tensors vary in strides, shape and type, and may be views of one another."""
    args, kwargs = pick_arguments(op, chance)
    bases = []
    for position, argument in enumerate(args):
        if argument is ALL and is_simple:
            bases.append((3 * torch.randn(SHAPE)).to(common_type))
            args[position] = (len(bases) - 1, LAYOUTS[0])
        elif argument is ALL:
            if not bases or chance.random() < 0.75:
                dtype = common_type if chance.random() < 0.7 else chance.choice(TYPES)
                bases.append((3 * torch.randn(SHAPE)).to(dtype))
            args[position] = (len(bases) - 1, chance.choice(LAYOUTS))
        elif isinstance(argument, torch.dtype):
            # A softmax's gradient is written in place only if this is the type of its operands.
            args[position] = common_type
    return bases, args, kwargs


def realise(bases, args):
    return [item[1](bases[item[0]]) if isinstance(item, tuple) else item for item in args]


def offers(op, bases, args, kwargs):
    """What the backend would call, were the bases made inside a graph and then never used again."""
    graph, mode = Graph(), FakeTensorMode()

    def add(node, fake):
        node.meta["val"] = fake
        return node

    def given(tensor):
        return add(graph.placeholder(f"input{len(graph.nodes)}"), mode.from_tensor(tensor))

    def call(function, *operands, **options):
        fakes = torch.fx.map_arg(operands, ops.fake_of)
        with mode:
            fake = function(*fakes, **options) if function not in kernels.OWN else fakes[0] * 1
        return add(graph.call_function(function, operands, options), fake)

    operands = torch.utils._pytree.tree_map_only(torch.Tensor, given, args)
    made = [call(aten.clone.default, node) for node in [given(base) for base in bases]]
    for position, (item, view) in enumerate(zip(args, realise(bases, args), strict=True)):
        if isinstance(item, tuple) and view.untyped_storage() is bases[item[0]].untyped_storage():
            place = view.shape, view.stride(), view.storage_offset()
            operands[position] = call(aten.as_strided.default, made[item[0]], *place)
        elif isinstance(item, tuple):
            with graph.inserting_before(None):
                source = given(view)
            operands[position] = call(aten.clone.default, source)
    graph.output([call(op, *operands, **kwargs)])
    program = translate(TracedGraph.of(GraphModule({}, graph)), has_budget=False)
    return program.forward[-1].in_place.values()


@pytest.mark.parametrize("op", every_op(), ids=lambda op: op.__name__)
def test_against_the_ordinary_form(op):
    chance, overwritten = random.Random(op.__name__), set()
    torch.manual_seed(0)
    for number, dtype in itertools.product(range(ROUNDS), TYPES):
        bases, args, kwargs = random_case(op, chance, dtype, is_simple=number == 0)
        try:
            expected = op(*realise(bases, args), **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        positions = set()
        for function in offers(op, bases, args, kwargs):
            copies = [base.clone() for base in bases]
            operands = realise(copies, args)
            actual = function(*operands, *kwargs.values())
            assert_same_bits(actual, expected)
            first = next(ops.leaves(actual))
            assert first.stride() == next(ops.leaves(expected)).stride()
            positions |= {i for i, operand in enumerate(operands) if operand is first}
        if number == 0 and next(ops.leaves(expected)).dtype == dtype:
            # These operands are distinct and laid out like the result, so every form must be used.
            assert positions == in_place.forms(op).keys(), dtype
        overwritten |= positions
    assert overwritten >= in_place.forms(op).keys()


def test_every_listed_name_has_a_form():
    """An op that has none is left out of the other tests."""
    names = {op.__name__.partition(".")[0] for op in every_op()}
    assert names >= in_place.POINTWISE | in_place.UPDATES


@pytest.mark.parametrize("op", every_op(), ids=lambda op: op.__name__)
def test_no_copy_is_hidden(op):
    """A budget is planned on the scratch of this form, so the ordinary one may take no more."""
    args, kwargs = pick_arguments(op, random.Random(0))
    dtype = torch.int32 if "bitwise" in op.__name__ else torch.float32
    dtype = torch.bool if "logical" in op.__name__ else dtype
    for form in in_place.forms(op).values():
        operands = [torch.ones(SHAPE, dtype=dtype) if item is ALL else item for item in args]
        with measured() as ordinary:
            result = next(ops.leaves(op(*operands, **kwargs)))
        with measured() as overwriting:
            form.function(*operands, **kwargs)
        scratch = ordinary.peak - result.nbytes
        assert scratch - 64 <= overwriting.peak <= scratch + result.nbytes / 8


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_gradient_of_cross_entropy_in_place(is_transposed):
    logits = torch.randn(7, 5).T if is_transposed else torch.randn(5, 7)
    target, weight = torch.tensor([1, -100, 6, 0, 1]), torch.rand(7)
    loss = torch.nn.functional.cross_entropy(logits.requires_grad_(), target, weight)
    (expected,) = torch.autograd.grad(3 * loss, logits)
    rest = torch.tensor(3.0), target, weight, 1, -100, weight[[1, 6, 0, 1]].sum()
    found = in_place.forms(kernels.cross_entropy_gradient)[0].function(logits.detach(), *rest)
    torch.testing.assert_close(found, expected)
    assert (found.data_ptr() == logits.data_ptr()) != is_transposed
