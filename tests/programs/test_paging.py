"""Any tensor can leave main memory: in whole programs, in containers, and on a failing disk."""

import contextlib
import re
import signal
import sys
from pathlib import Path

import pytest

from benchmarks.cgroups import inside, memory_cgroup
from fake_cuda import driver as fake_driver
from processes import MEMSTOW, ROOT, MiB, run, succeed

PAGED = Path(__file__).with_name("paged.py")


@pytest.mark.parametrize("room", ["roomy", "short"])
def test_no_write_is_lost_through_views_numpy_pointers_threads_and_forks(tmp_path, room):
    succeed(sys.executable, PAGED, "mixed", room, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("room", ["roomy", "short"])
def test_no_byte_is_lost_when_any_disk_operation_fails(tmp_path, room):
    library, folder = tmp_path / "faulty_disk.so", tmp_path / "files"
    source = ROOT / "tests" / "support" / "faulty_disk.cpp"
    succeed("c++", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", library, "-ldl")
    folder.mkdir()
    succeed(sys.executable, PAGED, "faults", room, folder, env={"LD_PRELOAD": str(library)})
    assert not list(folder.iterdir())


@contextlib.contextmanager
def container(mebibytes):
    with contextlib.ExitStack() as stack:
        try:
            yield stack.enter_context(memory_cgroup(mebibytes * MiB))
        except OSError as error:
            pytest.skip(f"cannot make a memory cgroup: {error}")


START = """
import sys, zlib, numpy, torch
from torch import nn
torch.manual_seed(0)
torch.ones(1).sqrt()
def show(tensors):
    print(*(zlib.crc32(each.detach().numpy()) for each in tensors))
"""
JOBS = {
    "weights, workers, a save and a resume": """
model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(24)))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
batches = torch.utils.data.DataLoader(torch.randn(32, 1500), batch_size=16, num_workers=2)
for epoch in range(2):
    for batch in batches:
        model(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
    if not epoch:
        torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
        for each, state in zip((model, optimizer), torch.load("saved.pt")):
            each.load_state_dict(state)
show(model.parameters())
""",
    "a worker that needs room": """
class Pictures(torch.utils.data.Dataset):
    __len__ = lambda self: 3
    __getitem__ = lambda self, at: torch.full((40 * 2**20,), at / 7)[::40].clone()
weights = [torch.full((2**22,), at / 3) for at in range(30)]
show(torch.utils.data.DataLoader(Pictures(), num_workers=1))
show(weights)
""",
    "an op that is larger than the container": """
with torch.no_grad():
    result = nn.Linear(8, 2**15)(torch.randn(5000, 8)).mul_(2)
    show([result.sum(1), result[-1]])
""",
    "arrays that NumPy changes in place": """
arrays = [numpy.full(2**22, at, numpy.float64) for at in range(20)]
for array in arrays:
    array *= 3
show(map(torch.from_numpy, arrays))
""",
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_that_its_container_kills_runs_there_with_the_same_bits(tmp_path, job):
    code = START + JOBS[job]
    expected = succeed(sys.executable, "-c", code, cwd=tmp_path).stdout
    with container(600) as cgroup:
        plain = run(*inside(cgroup, [sys.executable, "-c", code]), cwd=tmp_path)
        assert plain.returncode != 0
        command = [MEMSTOW, "run", "--budget", "auto", "-c", code]
        result = succeed(*inside(cgroup, command), cwd=tmp_path)
    assert result.stdout == expected
    assert "offloaded" in result.stderr


RSS = """
import memstow, time, torch
from torch import nn
torch.save(torch.ones(9), "saved.pt")
torch.optim.SGD([nn.Parameter(torch.ones(1))])
before = memstow.stats().rss_bytes
model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(64)))
built = memstow.stats()
torch.save(model.state_dict(), "saved.pt")
for _ in range(100):
    if (saved := memstow.stats().rss_bytes - before) < 64 * 2**20:
        break
    time.sleep(0.05)
print(built.peak_live_bytes, built.peak_rss_bytes - before, built.offloaded_bytes, saved)
"""


def test_rss_follows_the_budget_while_a_model_is_built_and_after_a_save(tmp_path):
    result = succeed(MEMSTOW, "run", "--budget", "32MiB", "-c", RSS, cwd=tmp_path)
    live, built, offloaded, saved = (int(word) / MiB for word in result.stdout.split())
    assert live <= 32
    assert offloaded >= 256 - 32
    assert max(built, saved) < 64
    assert re.search(r"offloaded up to 2\d\d.\d MiB at once; in all .* written", result.stderr)
    assert "nothing to act on" not in result.stderr


def test_the_report_says_what_was_offloaded(tmp_path):
    code = START + "model = nn.Sequential(*(nn.Linear(999, 999) for _ in range(8)))\n"
    code += "model(torch.ones(999)).sum().backward()"
    succeed(MEMSTOW, "run", "--budget", "16MiB", "--report", tmp_path / "run.html", "-c", code)
    page = (tmp_path / "run.html").read_text()
    assert re.search(r"<li>last step: .*offloaded: .*weights.* read, .* written", page)


MAPPED = """
import ctypes, memstow, torch
def is_in_file(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    for line in open("/proc/self/maps"):
        first, end = (int(word, 16) for word in line.split()[0].split("-"))
        if first <= middle < end:
            return "/" in line
"""


def test_memory_that_is_registered_with_a_gpu_keeps_its_pages():
    code = (
        MAPPED
        + """
tensors = [torch.ones(2**19)]
part = ctypes.c_void_p(tensors[0].data_ptr() + 2**20), ctypes.c_size_t(8192)
ctypes.CDLL("libcuda.so.1").cuMemHostRegister_v2(*part, 0)
tensors += [torch.ones(2**19) for _ in range(16)]
print(*map(is_in_file, tensors[:2]), memstow.stats().peak_live_bytes <= 8 * 2**20)
"""
    )
    folder = {"LD_LIBRARY_PATH": str(fake_driver.build().parent)}
    result = succeed(MEMSTOW, "run", "--budget", "8MiB", "-c", code, env=folder)
    assert result.stdout == "False True True\n"


def test_nothing_moves_while_a_disk_could_be_writing_for_linux_aio():
    code = (
        MAPPED
        + """
IO_SETUP, tensors = 206, [torch.ones(2**19)]
assert ctypes.CDLL(None).syscall(IO_SETUP, 1, ctypes.byref(ctypes.c_ulong())) == 0
tensors += [torch.ones(2**19) for _ in range(16)]
print(is_in_file(tensors[0]))
"""
    )
    assert succeed(MEMSTOW, "run", "--budget", "8MiB", "-c", code).stdout == "False\n"
    without = code.replace("assert ctypes", "# ")
    assert succeed(MEMSTOW, "run", "--budget", "8MiB", "-c", without).stdout == "True\n"


def test_a_kill_leaves_no_file(tmp_path):
    code = f"""
import os, torch
tensors = [torch.ones(2**20) for _ in range(8)]
print({str(tmp_path)!r} in open("/proc/self/maps").read(), flush=True)
os.kill(os.getpid(), 9)
"""
    result = run(MEMSTOW, "run", "--budget", "8MiB", "--offload", tmp_path, "-c", code)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "True\n")
    assert not list(tmp_path.iterdir())
