"""What every implementation of the device interface promises.

A test module imports all of this, and supplies two fixtures: `device`, the interface under test,
and `user_peak`, with the `read` and `reset` by which a user follows that device's peak.
"""

import gc
import threading

import pytest
import torch

from memstow.runtime._device_interface import LimitExceededError
from processes import MiB


def allocate(device, mebibytes):
    return torch.ones(mebibytes * MiB, dtype=torch.uint8, device=device.device)


def with_scratch(device):
    """Takes 24 MiB at its peak, and returns 4 of them."""
    scratch = allocate(device, 20)
    return scratch[: 4 * MiB] + 1


def about(mebibytes):
    return pytest.approx(mebibytes * MiB, abs=4096)


def test_a_measurement_has_the_result_its_peak_and_a_time(device):
    allocate(device, 60)
    earlier = allocate(device, 10)
    result, peak_bytes, seconds = device.measure(lambda: with_scratch(device))
    assert (result.min(), earlier.max(), peak_bytes) == (2, 1, about(24))
    assert seconds > 0


def test_a_limit_is_kept_or_reported(device):
    assert device.measure(lambda: with_scratch(device), limit=25 * MiB).peak_bytes == about(24)
    with pytest.raises(LimitExceededError) as caught:
        device.measure(lambda: with_scratch(device), limit=22 * MiB)
    assert caught.value.wanted_bytes == about(24)
    assert allocate(device, 60).min() == 1


def test_another_error_passes_through(device):
    with pytest.raises(ZeroDivisionError):
        device.measure(lambda: 1 / 0, limit=MiB)


def test_measurements_nest_unless_they_are_hidden(device):
    def hidden():
        allocate(device, 12)
        with device.unmeasured():
            return device.measure(lambda: allocate(device, 40).numel()).peak_bytes

    assert device.measure(lambda: device.measure(lambda: with_scratch(device)))[1] == about(24)
    assert device.measure(hidden)[:2] == (about(40), about(12))


def test_watermarks_and_the_user_s_peak_do_not_disturb_each_other(device, user_peak):
    # The traceback of an earlier test may still hold a tensor, which must not be freed midway.
    gc.collect()
    user_peak.reset()
    first, start = device.watermark(), user_peak.read()
    allocate(device, 40)
    second = device.watermark()
    kept = allocate(device, 20)
    assert second.take() == (about(20 + start / MiB), about(20 + start / MiB))
    assert user_peak.read() - start == about(40)
    del kept
    allocate(device, 30)
    user_peak.reset()
    assert user_peak.read() - start == about(0)
    assert [each.take().peak_bytes - start for each in (first, second, first)] == [
        about(40),
        about(30),
        about(0),
    ]


def test_a_watermark_sees_every_thread(device):
    watermark = device.watermark()
    thread = threading.Thread(target=allocate, args=(device, 20))
    thread.start()
    thread.join()
    usage = watermark.take()
    assert usage.peak_bytes - usage.live_bytes == about(20)


def test_memory_is_reported_and_released(device, user_peak):
    allocate(device, 200)
    device.synchronize()
    cached = user_peak.reserved()
    device.empty_cache()
    assert user_peak.reserved() <= cached - 190 * MiB
    free, total = device.memory_info()
    assert 200 * MiB < free <= total


def test_the_default_generator_replays_a_draw(device):
    generator = device.default_generator()
    state = generator.get_state()
    draw = torch.rand(100, device=device.device)
    assert not torch.rand(100, device=device.device).equal(draw)
    generator.set_state(state)
    assert torch.rand(100, device=device.device).equal(draw)


def test_the_kernel_config_follows_pytorch_s_settings(device, monkeypatch):
    before = device.kernel_config()
    assert {before} == {device.kernel_config()}
    for backend in (torch.backends.mkldnn, torch.backends.cudnn):
        monkeypatch.setattr(backend, "enabled", False)
    assert device.kernel_config() != before
