import os
import signal
import threading
import time
import traceback

import memstow
from processes import MiB, isolated, isolated_with_torch


def succeeds_in_child(body):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            body()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@isolated_with_torch
def test_fork_while_another_thread_allocates():
    import torch

    # OpenMP's own threads do not survive a fork.
    torch.set_num_threads(1)
    memstow.install(idle_seconds=0.01)
    sizes = (10, 50_000, 2 * MiB)
    inherited = [torch.ones(size) for size in sizes]
    done = threading.Event()

    def churn():
        while not done.is_set():
            for size in sizes:
                torch.ones(size).mul(2)

    def overwrite():
        for tensor in inherited:
            assert tensor.all()
            assert (tensor.zero_() + 3).mean() == 3

    thread = threading.Thread(target=churn, daemon=True)
    thread.start()
    assert all(succeeds_in_child(overwrite) for _ in range(100))
    done.set()
    thread.join()
    assert all(tensor.all() for tensor in inherited)


@isolated
def test_a_child_drops_idle_pages_and_releases_its_own():
    import torch

    torch.set_num_threads(1)
    memstow.install(idle_seconds=2)
    torch.ones(50 * MiB)
    parent = memstow.stats()

    def child():
        assert memstow.stats().reserved_bytes == 0
        assert memstow.stats().rss_bytes < parent.rss_bytes - 150 * MiB
        torch.ones(10 * MiB)
        assert memstow.stats().reserved_bytes >= 40 * MiB
        while memstow.stats().reserved_bytes:
            time.sleep(0.05)

    assert parent.reserved_bytes >= 200 * MiB
    assert succeeds_in_child(child)


@isolated_with_torch
def test_data_loader_workers():
    import torch
    from torch.utils.data import DataLoader

    memstow.install()
    rows = torch.arange(64.0)[:, None].repeat(1, 100_000)
    for _ in range(2):
        batches = list(DataLoader(rows, batch_size=8, num_workers=2))
        assert torch.equal(torch.cat(batches), rows)
