"""What is offloaded is never lost or read too early, and leaves nothing behind."""

import os
import re
import resource
from pathlib import Path

import pytest
import torch
from torch import nn

import memstow
import sim_device
from bits import assert_same_bits
from memstow.torch._fit.budget import slowdown
from memstow.torch._fit.offload.paging import Paging
from memstow.torch._offload_folders import usual_folders
from processes import MiB
from training import (
    DEVICE,
    Program,
    collect_garbage,
    frozen,
    live_bytes,
    measured_device,
    peak_bytes,
    plain_step,
    randn,
    reset_peak,
)

# What other files' tests leave behind would be offloaded first.
pytestmark = [pytest.mark.hooked(alone=True), pytest.mark.devices("cpu", "sim")]
__all__ = ["measured_device"]
MEASURES_PRICES = True
on_sim = pytest.mark.skipif(DEVICE != "sim", reason="it needs the simulated device")
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it is about the CPU's file")


def wide():
    return nn.Sequential(*(nn.Sequential(nn.Linear(300, 300), nn.Tanh()) for _ in range(24)))


def loss_of(model, _=0):
    return model(randn(16, 300)).square().mean()


def reading_state_at_once(model, optimizer, loss):
    plain_step(model, optimizer, loss)
    optimizer.seen = [*getattr(optimizer, "seen", []), hash(str(frozen(optimizer.state_dict())))]
    model.register_buffer("seen", torch.tensor(optimizer.seen))


@pytest.mark.parametrize(("share", "budget"), [(0.6, "min"), (0.6, None), (0.8, None)])
def test_state_can_be_read_right_after_each_step(share, budget):
    program = Program(wide, loss_of, step=reading_state_at_once, steps=4)
    assert program.check(share, budget).report.offloaded_bytes


@pytest.mark.devices("sim")
@on_sim
def test_copies_in_both_directions_overlap_the_work():
    fused = lambda parameters: torch.optim.AdamW(parameters, fused=True)  # noqa: E731
    sim_device.take_counters()
    # The activations need the room that the update then has for its copies.
    Program(wide, lambda model, _: model(randn(3000, 300)).square().mean(), fused).check(0.4)
    assert sim_device.take_counters().streams_copying == 2


def started(**options):
    torch.manual_seed(0)
    model = wide().to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    return memstow.fit(model, optimizer, budget="min", **options), optimizer


@pytest.mark.parametrize("has_state", [False, True])
def test_a_full_disk_is_an_error_before_any_weight_changes(tmp_path, has_state):
    model, optimizer = started(offload=tmp_path)
    if has_state:
        memstow.unfit(model)
        plain_step(model, optimizer, lambda: loss_of(model))
        memstow.fit(model, optimizer, budget="min", offload=tmp_path)
    before = frozen([model.state_dict(), optimizer.state_dict()])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * MiB, limits[1]))
    try:
        with pytest.raises(
            memstow.FileError, match=f" {tmp_path}: File too large. No (state|tensor) was lost"
        ):
            plain_step(model, optimizer, lambda: loss_of(model))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_bits(frozen([model.state_dict(), optimizer.state_dict()]), before)
    plain_step(model, optimizer, lambda: loss_of(model))
    assert memstow.explain().jobs[-1].offloaded_bytes > 16 * MiB


@pytest.mark.devices("cpu")
@on_cpu
def test_a_folder_that_is_memory_is_not_chosen(monkeypatch):
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert usual_folders()
    assert "/dev/shm" not in map(str, usual_folders())


@pytest.mark.devices("cpu")
@on_cpu
def test_the_files_need_few_descriptors_and_do_not_grow(tmp_path):
    def disk_bytes():
        links = Path("/proc/self/fd").iterdir()
        files = [each.stat() for each in links if str(each.resolve()).startswith(str(tmp_path))]
        assert len(files) <= 3
        return sum({each.st_ino: each.st_blocks * 512 for each in files}.values())

    model, optimizer = started(offload=tmp_path)
    whole_bytes = 4 * sum(each.nbytes for each in model.parameters())
    for _ in range(6):
        plain_step(model, optimizer, lambda model=model: loss_of(model))
        # A child that has ended needs none of the space.
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
    assert whole_bytes / 2 < disk_bytes() < 1.2 * whole_bytes
    memstow.unfit(model)
    assert disk_bytes() < MiB


def mapped_model(path):
    torch.manual_seed(0)
    torch.save(wide().state_dict(), path)
    model = wide()
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


@pytest.mark.devices("cpu")
@on_cpu
def test_mapped_weights_are_never_written_and_a_fixed_set_stays(tmp_path):
    model, x = mapped_model(tmp_path / "weights.pt"), randn(4, 300)
    weight_bytes = sum(each.nbytes for each in model.parameters())
    with torch.no_grad():
        expected = model(x)
        memstow.fit(model, budget=live_bytes() + 3 * weight_bytes // 4)
        for _ in range(5):
            assert_same_bits(model(x), expected)
    report = memstow.explain().jobs[-1]
    assert report.offloaded_by_category.keys() == {"weights"}
    assert report.bytes_written == 0
    # Evicting the least recently used would read them all.
    assert weight_bytes / 4 < report.bytes_read < weight_bytes / 2


@pytest.mark.devices("cpu")
@on_cpu
def test_mapped_weights_train_and_their_file_is_left_alone(tmp_path):
    path = tmp_path / "weights.pt"
    report = Program(lambda: mapped_model(path), loss_of).check(0.2).report
    assert {"weights", "gradients", "optimizer state"} <= report.offloaded_by_category.keys()
    assert report.offloaded_bytes == sum(report.offloaded_by_category.values())
    torch.manual_seed(0)
    assert_same_bits(frozen(torch.load(path)), frozen(wide().state_dict()))


@pytest.mark.devices("cpu")
@on_cpu
def test_frozen_weights_are_written_once():
    def make():
        model = wide().requires_grad_(False)
        model[0][0].bias.requires_grad_()
        return model

    plain = Program(make, loss_of).run()
    fitted = Program(make, loss_of, steps=3).run(live_bytes() + 4 * MiB)
    assert_same_bits(fitted.bits, plain.bits)
    assert fitted.report.bytes_read > 8 * MiB
    assert fitted.report.bytes_written < MiB
    assert "read, " in str(fitted.report)


@pytest.mark.devices("cpu")
@on_cpu
def test_a_job_that_is_slowed_down_is_told_once_what_budget_would_do(monkeypatch):
    monkeypatch.setattr(slowdown, "_LEAST_LOST_SECONDS", 0)
    # However fast this machine is, each wait for the disk now seems to take a minute.
    take = Paging.take_traffic
    slow = lambda self: (each := take(self))._replace(seconds=60 * bool(each.bytes_read))  # noqa: E731
    monkeypatch.setattr(Paging, "take_traffic", slow)
    program = Program(wide, loss_of, steps=4)
    with pytest.warns(memstow.BudgetWarning, match="times as slow") as caught:
        program.run(live_bytes() + 6 * MiB)
    (warning,) = caught
    advised = re.search(r"A budget of (.*) would avoid", str(warning.message))[1]
    assert program.run(advised).report.bytes_read == 0


@pytest.mark.devices("cpu")
@on_cpu
def test_a_forked_child_that_trains_does_not_change_its_parent_s_state():
    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    before = frozen(optimizer.state_dict())
    if (child := os.fork()) == 0:
        status = 1
        try:
            torch.set_num_threads(1)
            plain_step(model, optimizer, lambda: loss_of(model))
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_same_bits(frozen(optimizer.state_dict()), before)


@pytest.mark.devices("cpu")
@on_cpu
def test_a_forked_child_sees_the_state_of_that_moment():
    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    before, (wait, go) = frozen(optimizer.state_dict()), os.pipe()
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        os.read(wait, 1)
        os._exit(frozen(optimizer.state_dict()) != before)
    for state in optimizer.state.values():
        state["exp_avg"].fill_(1)
    plain_step(model, optimizer, lambda: loss_of(model))
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
    assert all(state["exp_avg"].min() > 0.8 for state in optimizer.state.values())
    assert memstow.explain().jobs[-1].offloaded_bytes > 16 * MiB


@pytest.mark.parametrize("refer", [lambda tensor: tensor, torch.Tensor.t], ids=["object", "view"])
def test_writes_through_references_to_the_state_are_not_lost(refer):
    def step(model, optimizer, loss):
        plain_step(model, optimizer, loss)
        if not hasattr(optimizer, "momenta"):
            optimizer.momenta = [refer(each["exp_avg"]) for each in optimizer.state.values()][::6]
        for each in optimizer.momenta:
            each.mul_(0.5)

    def loss(model, number):
        return model(randn(1500 if number % 2 else 16, 300)).square().mean()

    assert Program(wide, loss, step=step, steps=4).check(0.45).report.offloaded_bytes


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("offload", ["auto", None])
def test_state_that_was_mapped_from_a_file_survives_saving_to_it(tmp_path, offload):
    path, (model, optimizer) = tmp_path / "state.pt", started(offload=offload)
    plain_step(model, optimizer, lambda: loss_of(model))
    torch.save(optimizer.state_dict(), path)
    optimizer.load_state_dict(torch.load(path, mmap=True, map_location="cpu"))
    plain_step(model, optimizer, lambda: loss_of(model))
    expected = frozen(optimizer.state_dict())
    torch.save(optimizer.state_dict(), path)
    assert_same_bits(frozen(torch.load(path)), expected)


def test_loading_state_of_another_type_keeps_the_budget():
    model, optimizer = started()
    plain_step(model, optimizer, lambda: loss_of(model))
    saved = optimizer.state_dict()
    saved["state"] = {
        key: {name: each.half() for name, each in state.items()}
        for key, state in saved["state"].items()
    }
    plain = torch.optim.AdamW(wide().parameters())
    plain.load_state_dict(saved)
    expected = frozen(plain.state_dict())
    del plain
    reset_peak()
    before = live_bytes()
    optimizer.load_state_dict(saved)
    assert peak_bytes() < max(before, memstow.explain().jobs[-1].budget) + MiB
    assert_same_bits(frozen(optimizer.state_dict()), expected)


def test_deleting_the_model_and_optimizer_frees_their_memory_at_once():
    collect_garbage()
    before = live_bytes()
    model, optimizer = started()
    plain_step(model, optimizer, lambda model=model: loss_of(model))
    del model, optimizer
    assert live_bytes() < before + MiB / 4
