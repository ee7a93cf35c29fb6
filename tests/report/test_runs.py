"""What `memstow run --report` finds in real programs, and whether its advice comes true."""

import contextlib
import json
import re
import shlex
import sys
from collections import Counter

import pytest

import memstow
from benchmarks.cgroups import inside, memory_cgroup
from memstow._sizes import parse_size
from memstow.planning._trace import Trace
from memstow.report._breakdown import by_category, live_at, module_tree, moment_of
from processes import MEMSTOW, ROOT, MiB, run, succeed

PROGRAM = ROOT / "tests" / "programs" / "reported.py"


def record(folder, *program, check=succeed):
    options = "--report", "page.html", "--trace", "run.json"
    result = check(MEMSTOW, "run", *options, *program, cwd=folder)
    return result, memstow.load(folder / "run.json")


def script(folder, text):
    (folder / "train.py").write_text(text)
    return "train.py"


def most_of(trace, category):
    own = (b for b, each in zip(trace.buffers, trace.categories, strict=True) if each == category)
    return Trace([buffer._replace(name="") for buffer in own]).peak_live_bytes


def by_module(trace, category):
    found = Counter()
    for buffer, each, module in zip(trace.buffers, trace.categories, trace.modules, strict=True):
        found[module] += buffer.size * (each == category)
    return +found


def follow_advice(page, folder):
    """Runs the page's last command, which must keep its word. Returns its words and its peak."""
    words = shlex.split(page.locator("#advice pre").last.inner_text())
    followed = succeed(MEMSTOW, *words[1:], cwd=folder).stderr
    peak = parse_size(re.search(r"peak ([\d.]+ \w+) of tensors", followed)[1])
    assert "BudgetWarning" not in followed
    assert peak == pytest.approx(parse_size(words[3]), rel=0.1)
    return words, peak


@pytest.mark.parametrize("name", ["trainer", "lora", "resnet", "generation"])
def test_the_split_is_true_and_so_is_the_advice(name, tmp_path, show):
    result, trace = record(tmp_path, PROGRAM, name)
    for category, nbytes in json.loads(result.stdout.splitlines()[-1]).items():
        assert most_of(trace, category) == pytest.approx(nbytes, rel=0.01), category
    live = live_at(trace, moment_of(trace))
    split = by_category(trace, live)
    assert split.get("other", 0) < 0.05 * trace.peak_live_bytes
    assert max(split, key=split.get) in ("activations", "temporaries")
    assert {trace.origins[index].partition(":")[0] for index in live} <= {"reported.py", ""}
    # Small blocks and mapped weights have no line, and they are little of what a step makes.
    made = [index for index in live if trace.categories[index] in ("activations", "temporaries")]
    placed = sum(trace.buffers[index].size for index in made if trace.origins[index])
    assert placed > 0.9 * sum(trace.buffers[index].size for index in made)
    assert re.search(r"at the peak: .* activations.* weights", result.stderr)
    page = show(tmp_path / "page.html")
    assert "layers.*" in page.text_content("#modules")
    if name == "generation":
        assert "the first calls of the model" in page.inner_text("#advice")
        assert follow_advice(page, tmp_path)[1] < 0.5 * trace.peak_live_bytes
        return
    assert {phase for _, phase in trace.phases} == {"", "forward", "backward", "update"}
    assert all(phase in page.inner_text("#stack") for phase in ("forward", "backward", "update"))
    words, peak = follow_advice(page, tmp_path)
    assert words[:3] + words[4:] == ["memstow", "run", "--budget", str(PROGRAM), name]
    assert peak < 0.8 * trace.peak_live_bytes


def test_a_sequence_of_unlike_layers_keeps_its_rows_and_its_least_budget_holds(tmp_path, show):
    text = """import torch
from torch import nn
layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6))
net = nn.Sequential(nn.Embedding(1000, 128), *layers, nn.Linear(128, 1000))
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(3):
    tokens = torch.randint(1000, (16, 128))
    nn.functional.cross_entropy(net(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    _, trace = record(tmp_path, script(tmp_path, text))
    top = module_tree(trace, live_at(trace, moment_of(trace)))[0]
    assert {row.name: len(row.members) for row in top.children} == {"*": 6, "0": 0, "7": 0}
    follow_advice(show(tmp_path / "page.html"), tmp_path)


def test_recording_changes_neither_the_results_nor_the_peak(tmp_path):
    text = """import memstow, torch
from torch import nn
torch.manual_seed(0)
torch.ones(1).sqrt()
net = nn.Sequential(*(nn.TransformerEncoderLayer(64, 4, 256) for _ in range(3)))
optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
with torch.inference_mode():
    net(torch.randn(8, 1, 64))
for _ in range(12):
    net(torch.randn(128, 8, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(memstow.stats().peak_live_bytes // 2**20, *(p.sum().item() for p in net.parameters()))
"""
    result, _ = record(tmp_path, script(tmp_path, text))
    assert result.stdout == succeed(MEMSTOW, "run", "train.py", cwd=tmp_path).stdout
    assert re.search(
        r"about [\d.]+ times as long: memstow run --budget \w+ train.py", result.stderr
    )


def test_odd_steps_still_get_a_page(tmp_path):
    """A resized result, a failed backward pass, a kept graph, NumPy's batches and a long loop."""
    text = """import contextlib, numpy, torch
cell, grown = torch.nn.RNNCell(64, 64), torch.ones(1)
optimizer = torch.optim.SGD(cell.parameters())
for step in range(4):
    state = None
    for _ in range(500):
        state = cell(torch.from_numpy(numpy.ones((64, 64), "f")), state).sin().cos()
    torch.cat([grown.clone(), torch.ones(999)], out=grown)
    if step == 0:
        state.register_hook(lambda _: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        state.sum().backward(retain_graph=True)
        state.mean().backward()
    optimizer.step()
"""
    result, _ = record(tmp_path, script(tmp_path, text))
    assert result.stderr.count("memstow: wrote") == 2
    assert "Traceback" not in result.stderr


def test_a_run_that_dies_in_its_first_update_gets_no_forecast(tmp_path, show):
    text = """import torch
net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
net(torch.randn(64, 1024)).sum().backward()
torch.optim.Adam(net.parameters()).step()
"""
    record(tmp_path, "--limit", "100MiB", script(tmp_path, text), check=run)
    assert "before its first step was over" in show(tmp_path / "page.html").inner_text("#advice")


def test_memory_that_no_op_makes_gets_no_forecast(tmp_path, show):
    text = """import numpy, torch
net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
for _ in range(3):
    loss = net(torch.randn(512, 512)).sum()
    table = numpy.ones(2**22)
    loss.backward()
    del table
"""
    record(tmp_path, script(tmp_path, text))
    words = show(tmp_path / "page.html").inner_text("#advice")
    assert "not made by PyTorch's ops" in words
    assert "memstow run --budget auto train.py" in words


def test_the_backend_s_kernels_belong_to_their_modules_in_both_passes(tmp_path, show):
    _, trace = record(tmp_path, PROGRAM, "compiled")
    assert "on the CPU, uncompiled" in show(tmp_path / "page.html").inner_text("#advice")
    for block in range(3):
        assert by_module(trace, "activations")[f"Sequential.{block}.1"] >= 3 * 4 * MiB
        assert by_module(trace, "temporaries")[f"Sequential.{block}.2"] >= 3 * 4 * MiB


def test_the_backward_pass_belongs_to_modules_and_a_budget_gets_no_advice(tmp_path, show):
    text = """import torch
net = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in [(8, 512), (512, 64), (64, 8)]))
for _ in range(2):
    net(torch.randn(4096, 8)).sum().backward()
"""
    _, trace = record(tmp_path, script(tmp_path, text))
    made = by_module(trace, "temporaries")
    assert (made["Sequential.1"] // MiB, made["Sequential.2"] // MiB) == (2 * 8, 2 * 1)
    record(tmp_path, "--budget", "1GiB", "train.py")
    assert show(tmp_path / "page.html").locator("#advice").count() == 0


def test_weights_and_state_are_not_called_temporaries(tmp_path, show):
    text = """import torch
def main():
    net = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(16)))
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    for _ in range(2):
        net(torch.randn(1, 512)).sum().backward(); optimizer.step(); optimizer.zero_grad()
main()
"""
    record(tmp_path, script(tmp_path, text))
    page = show(tmp_path / "page.html")
    words = " ".join(page.inner_text("#split").split())
    assert re.match(r"optimizer state 32.0 MiB 50% \w+ 16.0 MiB 25% \w+ 16.0 MiB 25%", words)
    assert "backend" not in page.inner_text("body")


def test_a_thousand_modules_with_markup_in_their_names(tmp_path, show):
    name = "<img src=x onerror=alert(1)>{{ 7 }}"
    text = f"""import torch
from torch import nn
layers = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(334)))
net = nn.Sequential()
net.add_module({name!r}, layers)
for number in range(300):
    net.add_module(f"part_{{number}}", nn.Tanh())
net(torch.randn(600, 32)).sum().backward()
"""
    record(tmp_path, script(tmp_path, text))
    page = show(tmp_path / "page.html")
    row = page.locator("#modules summary", has_text=name)
    assert row.inner_text().startswith(f"{name}.* \N{MULTIPLICATION SIGN} 334")
    assert page.locator("#modules summary").count() < 310
    linear, tanh = row.locator("xpath=../details/summary").all()
    assert linear.is_visible()
    assert tanh.is_visible()
    row.click()
    assert not linear.is_visible()
    assert not tanh.is_visible()


GREEDY = """import torch
net = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 2**15))
torch.ones(%d * 2**20, dtype=torch.uint8)
kept = [net(torch.randn(256, 256)) for _ in range(1000)]
"""


def test_a_run_that_dies_shows_that_moment_and_not_its_peak(tmp_path, show):
    text = GREEDY.replace("randn(256,", "randn(320,") % 100
    result, trace = record(tmp_path, "--limit", "140MiB", script(tmp_path, text), check=run)
    assert "when it ran out of memory" in result.stderr
    assert (trace.buffers[trace.refused].size, trace.modules[trace.refused]) == (
        40 * MiB,
        "Sequential.1",
    )
    words = " ".join(show(tmp_path / "page.html").inner_text("#refused").split())
    assert "--budget auto" in show(tmp_path / "page.html").inner_text("#advice")
    assert "a request for 40.0 MiB in Sequential.1 (train.py:4), with 11" in words


def test_a_container_that_fills_up_still_gives_a_page(tmp_path):
    with contextlib.ExitStack() as stack:
        try:
            cgroup = stack.enter_context(memory_cgroup(900 * MiB))
        except OSError:
            pytest.skip("needs a memory cgroup")

        def run_inside(*words, cwd):
            return run(*inside(cgroup, [*map(str, words)]), cwd=cwd)

        _, trace = record(tmp_path, script(tmp_path, GREEDY % 1), check=run_inside)
    assert trace.buffers[trace.refused].size == 32 * MiB


def test_under_a_launcher_the_page_is_the_child_s(tmp_path):
    script(tmp_path, "import torch\nx = torch.ones(25_000_000)")
    result, trace = record(tmp_path, "accelerate", "launch", "--cpu", "train.py")
    assert (trace.name, trace.origins, trace.peak_live_bytes) == (
        "train.py",
        ("train.py:2",),
        10**8,
    )
    assert result.stderr.count("wrote ") == 2


def test_a_gpu_s_history_is_matched_with_the_labels(tmp_path):
    """PyTorch's profiler records the CPU's blocks here, and they pass for a GPU's."""
    program = """
import json, sys, time, torch
from memstow.runtime._labels import Journal
from memstow.torch._watch.gpu_history import GpuHistory
from memstow.torch._watch import owners
from memstow.torch._watch.watcher import Watcher

torch.cuda.memory._record_memory_history = lambda **_: None
gpu = GpuHistory(journal := Journal())
gpu.start()
owners._core = type("Core", (), {"mark_blocks": lambda *given: gpu.mark(*given) or []})
Watcher(journal, gpu.mark).install()
with torch.profiler.profile(profile_memory=True) as profile:
    net = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.Tanh())
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(2):
        net(torch.randn(4096, 512)).sum().backward(); optimizer.step(); optimizer.zero_grad()
profile.export_chrome_trace("profile.json")
document = json.load(open("profile.json"))
changes = [e for e in document["traceEvents"] if e["name"] == "[memory]"]
events = [
    {"action": "alloc" if e["args"]["Bytes"] > 0 else "free_completed", "addr": e["args"]["Addr"],
     "size": abs(e["args"]["Bytes"]), "time_us": document["baseTimeNanoseconds"] // 1000 + e["ts"]}
    for e in sorted(changes, key=lambda e: e["ts"])
]
events.append({"action": "oom", "size": 2**40, "time_us": time.time_ns() // 1000})
torch.cuda.memory._snapshot = lambda: {"segments": [], "device_traces": [events]}
gpu.finish("train.py", ran_out=True).trace.save("run.json")
"""
    succeed(sys.executable, "-c", program, cwd=tmp_path)
    trace, weight_bytes = memstow.load(tmp_path / "run.json"), 513 * 1024 * 4
    found = [most_of(trace, name) for name in ("weights", "gradients", "optimizer state", "inputs")]
    assert found == pytest.approx([weight_bytes, weight_bytes, 2 * weight_bytes, 8 * MiB], rel=0.01)
    assert by_module(trace, "activations")["Sequential.1"] == 2 * 16 * MiB
    assert trace.buffers[trace.refused].size == 2**40
