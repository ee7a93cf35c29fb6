import threading

import numpy as np
import pytest

import memstow
from devices import new_device
from processes import MiB


def address_of(nbytes, device):
    with memstow.workspace(nbytes, device) as block:
        assert block.nbytes == nbytes
        return block.ptr


def test_it_grows_to_the_largest_request_and_then_allocates_nothing():
    device = new_device()
    for nbytes in (4, MiB, 100, 5 * MiB):
        address_of(nbytes, device)
    assert len({address_of(nbytes, device) for nbytes in (1, 5 * MiB, MiB)}) == 1
    stats = memstow.stats(device)
    assert (stats.allocations, stats.live_bytes, stats.peak_live_bytes) == (3, 5 * MiB, 5 * MiB)
    assert address_of(0, device) == 0
    memstow.release(device)
    assert memstow.stats(device).reserved_bytes == 0


def test_it_nests_and_comes_back_on_an_exception():
    device, addresses = new_device(), []

    def nest(depth):
        with memstow.workspace(64 * depth, device) as block:
            addresses.append(block.ptr)
            1 / (depth - 1)
            nest(depth - 1)

    for _ in range(3):
        with pytest.raises(ZeroDivisionError):
            nest(5)
    assert len(set(addresses[-5:])) == len(set(addresses)) == memstow.stats(device).allocations == 5


def test_each_thread_has_its_own_until_it_ends():
    device, addresses = new_device(), []
    for _ in range(200):
        thread = threading.Thread(target=lambda: addresses.append(address_of(MiB, device)))
        with memstow.workspace(MiB, device) as own:
            thread.start()
            thread.join()
            assert own.ptr != addresses[-1]
    assert memstow.stats(device).live_bytes == MiB


def test_what_escapes_is_never_lent_again():
    with memstow.workspace(8) as block:
        view = block.view(0, 1, "int64")
        escaped = np.from_dlpack(view)
        escaped[0] = 1
    with pytest.raises(memstow.BlockError, match="workspace has been left"):
        np.from_dlpack(view)
    memstow.release()
    with memstow.workspace(8) as block:
        memoryview(block)[:] = bytes(8)
    assert escaped[0] == 1
    del escaped
    memstow.release()


def test_running_out_loses_nothing():
    device = new_device(8 * MiB)
    address_of(6 * MiB, device)
    with pytest.raises(memstow.OutOfMemoryError):
        address_of(9 * MiB, device)
    assert address_of(8 * MiB, device)
