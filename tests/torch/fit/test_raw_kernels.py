"""What a kernel that the recorder cannot see or repeat has touched is kept, and only that."""

import ctypes
import signal
import threading

import pytest
import torch
from torch import nn

import memstow
from training import (
    DEVICE,
    HAS_WRITE_BARRIER,
    Program,
    Residual,
    live_bytes,
    mean_square,
    measured_device,
    plain_step,
    stack,
)

pytestmark = [
    pytest.mark.hooked,
    pytest.mark.skipif(DEVICE == "cuda", reason="the host cannot write to a GPU's memory"),
]
__all__ = ["measured_device"]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is written for the CPU's tensors")


def floats_at(address, count):
    return (ctypes.c_float * count).from_address(address)


def through_numpy(tensor):
    tensor.detach().numpy()[...] *= 0.5


def through_a_pointer(tensor):
    # One element of many, which a sample of values would miss.
    floats_at(tensor.data_ptr(), tensor.numel())[tensor.numel() // 3] += 1


def through_dlpack(tensor):
    torch.from_dlpack(tensor.detach()).mul_(0.5)


def on_another_thread(tensor):
    thread = threading.Thread(target=tensor.data.mul_, args=(0.5,))
    thread.start()
    thread.join()


WRITES = [
    through_numpy,
    through_a_pointer,
    through_dlpack,
    *[on_another_thread] * HAS_WRITE_BARRIER,
]


@pytest.mark.parametrize("write", WRITES)
@on_cpu
def test_a_raw_write_to_a_result_keeps_that_tensor_alone(write):
    class Raw(Residual):
        def forward(self, x):
            normed = self.norm(x)
            write(normed)
            return x + self.down(nn.functional.gelu(self.up(normed)))

    report = Program(lambda: stack(Raw, 12), mean_square).check(0.4).report
    assert report.kept["3"] == "a raw kernel touched it"
    assert "3" in report.recomputed


@pytest.mark.parametrize("write", WRITES)
@on_cpu
def test_a_raw_write_to_an_input_after_its_results_were_dropped(write):
    def step(model, optimizer, loss):
        value = loss()
        write(model[0].up.bias)
        write(model[1].up.weight)
        plain_step(model, optimizer, lambda: value)

    assert "1" in Program(stack, mean_square, step=step).check(0.4).report.recomputed


@pytest.mark.parametrize("rows", [1, 1024])
@on_cpu
def test_a_buffer_that_numpy_has_had_a_view_of_all_along(rows):
    class Counting(Residual):
        def __init__(self):
            super().__init__()
            self.shift = torch.zeros(rows, 64)
            self.view = self.shift.numpy()

        def forward(self, x):
            x = self.inner(x + self.shift)
            self.view += 1
            return x

    assert Program(lambda: stack(Counting), mean_square).check(0.5).report.recomputed


@on_cpu
def test_weights_that_numpy_has_only_looked_at_are_still_used_to_recompute():
    def step(model, optimizer, loss):
        assert all(each.detach().numpy().size for each in model.parameters())
        plain_step(model, optimizer, loss)

    assert not Program(stack, mean_square, step=step).check(0.3).report.kept


@pytest.mark.devices("cpu", "sim")
def test_a_write_through_a_pointer_that_was_kept_is_an_error_and_never_a_wrong_result():
    model = stack().to(DEVICE)
    weight = floats_at(model[0].up.weight.data_ptr(), 64 * 256)
    # An accelerator's pager cannot know of a pointer that is older than it is.
    memstow.fit(model, budget="min", offload="auto" if DEVICE == "cpu" else None)
    loss = mean_square(model)
    weight[5000] *= 1 + 2**-20
    with pytest.raises(memstow.RecomputeError, match="came back with other bits"):
        loss.backward()
    assert memstow.explain().jobs[-1].kept["0"] == "it once came back with other bits"
    loss = mean_square(model)
    weight[5000] *= 2
    loss.backward()


@on_cpu
def test_a_result_that_comes_back_smaller_is_an_error_and_no_crash():
    mask, source = torch.ones(2**18, dtype=torch.bool), torch.randn(2**18)
    address, model = mask.data_ptr(), stack()
    memstow.fit(model, budget=live_bytes() + 3 * 2**20, offload=None)
    first = model(torch.ones(1, 64)).sum()
    loss = first + model(source.masked_select(mask).mul_(2).view(-1, 64)).sum()
    ctypes.memset(address + 8, 0, len(mask) - 8)
    with pytest.raises(memstow.RecomputeError, match="came back with other bits"):
        loss.backward()


def test_a_custom_op_s_python_runs_once():
    calls = []

    @torch.library.custom_op("raw_kernels::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * len(calls)

    noted.register_autograd(lambda _, gradient: gradient)

    class Noting(Residual):
        def forward(self, x):
            return self.inner(noted(x))

    def make():
        calls.clear()
        return stack(Noting)

    assert Program(make, mean_square).check(0.4).report.recomputed
    assert len(calls) == 3 * 8


@pytest.mark.devices("cpu", "sim")
def test_the_result_of_a_kernel_that_races_is_kept():
    class Scattering(Residual):
        def forward(self, x):
            places = torch.arange(len(x), device=DEVICE).flip(0)
            return self.inner(x.index_put((places,), x, accumulate=True))

    report = Program(lambda: stack(Scattering), mean_square).check(0.45).report
    assert report.kept["2"] == "its kernel may not repeat its bits"
    assert "2" in report.recomputed


@pytest.mark.devices("sim")
@pytest.mark.skipif(DEVICE == "cpu", reason="it needs streams")
def test_what_another_stream_reads_is_not_freed_under_it():
    side = torch.Stream(DEVICE)

    class Logging(Residual):
        def forward(self, x):
            normed = self.norm(x)
            side.wait_stream(torch.accelerator.current_stream())
            with side:
                normed.detach().sum()
            return x + self.down(nn.functional.gelu(self.up(normed)))

    def loss(model, _):
        value = mean_square(model)
        torch.accelerator.current_stream().wait_stream(side)
        return value

    assert (
        Program(lambda: stack(Logging), loss).check(0.5).report.kept["2"]
        == "another stream used it"
    )


@pytest.mark.parametrize("offload", ["auto", None])
@on_cpu
def test_ctrl_c_always_interrupts(offload):
    def interrupt(*_):
        raised.append(1)
        raise KeyboardInterrupt

    model, raised, caught = stack(), [], 0
    optimizer = torch.optim.AdamW(model.parameters())
    memstow.fit(model, optimizer, budget="min", offload=offload)
    plain_step(model, optimizer, lambda: mean_square(model))
    earlier = signal.signal(signal.SIGPROF, interrupt)
    try:
        for number in range(40):
            try:
                signal.setitimer(signal.ITIMER_PROF, 0.001 * (1 + number))
                mean_square(model).backward()
                signal.setitimer(signal.ITIMER_PROF, 0)
            except KeyboardInterrupt:
                caught += 1
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    assert caught == len(raised) > 0
    plain_step(model, optimizer, lambda: mean_square(model))
