"""Real programs give the same results under `memstow run`. They download their models."""

import re
import signal
import sys

import pytest
import transformers

import memstow
from benchmarks.post_training import TRAINERS
from benchmarks.programs import PROGRAMS
from processes import MEMSTOW, ROOT, TRANSFORMERS, python, run, succeed

TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
)


@pytest.mark.parametrize("program", PROGRAMS)
def test_an_example_gives_the_same_result(program):
    words = ROOT / "examples" / f"{program}.py", "--short"
    stock, ours = python(*words, preload=TRANSFORMERS), succeed(MEMSTOW, "run", *words)
    assert ours.stdout.splitlines()[-1] == stock.stdout.splitlines()[-1]
    assert re.search(r"memstow: .*peak [\d.]+ [KM]iB live", ours.stderr)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_trainer_of_trl_s_gives_the_same_weights_under_a_budget(trainer, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    words = ROOT / "examples" / "post_train.py", trainer, "--model", tmp_path, "--short"

    def result(done):
        digest, loss = re.search(r"^result (\w+) loss (\S+)", done.stdout, re.MULTILINE).groups()
        return digest, float(loss)

    stock = result(python(*words, preload=TRANSFORMERS))
    exact = succeed(MEMSTOW, "run", "--budget", "48MiB", *words)
    assert result(exact) == stock
    assert "offloaded" in exact.stderr
    inexact = succeed(MEMSTOW, "run", "--budget", "48MiB", "--inexact", *words)
    assert result(inexact)[1] == pytest.approx(stock[1], abs=1e-3)
    assert "the last projection and its loss" in inexact.stderr


def test_two_ranks_train_to_the_same_weights(tmp_path):
    script, cache = ROOT / "tests" / "programs" / "ranks.py", tmp_path / "cache"
    stock = succeed(sys.executable, *TORCHRUN, script, "plain")
    # Started by torchrun, so that the ranks race to build the hook.
    ours = succeed(
        *(
            sys.executable,
            *TORCHRUN,
            "--no-python",
            MEMSTOW,
            "run",
            "--report",
            tmp_path / "run.html",
        ),
        *(script, "plain", "static", "backend", "tuned"),
        env={"MEMSTOW_CACHE_DIR": str(cache)},
    )
    [ddp, fsdp] = sorted(set(re.findall(r"(\w+) plain (\w+)", stock.stdout)))
    expected = [ddp] * 6 + [fsdp] * 4
    assert sorted(re.findall(r"(\w+) (?:plain|static|backend) (\w+)", ours.stdout)) == expected
    [first_rank, second_rank] = re.findall(r"DDP tuned (\w+)", ours.stdout)
    assert first_rank == second_rank
    assert sorted(re.findall(r"memstow: rank (\d): peak", ours.stderr)) == ["0", "1"]
    assert {path.name for path in tmp_path.glob("*.html")} == {"run.rank0.html", "run.rank1.html"}
    assert (len(list(cache.glob("torch*.so"))), list(cache.glob("*damaged*"))) == (1, [])
    assert (cache / "tuning.json").read_text().count('"key"') == 2


def test_a_short_soak():
    assert (
        "idle"
        in succeed(
            sys.executable, ROOT / "tests" / "programs" / "soak.py", "--seconds", 2, "--shapes", 8
        ).stdout
    )


WRITERS = {
    "plan.json": "memstow.save_plan(memstow.plan(trace), path)",
    "plan.csv": "memstow.save_plan(memstow.plan(trace), path)",
    "trace.json": "trace.save(path)",
    "report.html": "memstow.save_report(trace, path)",
    "tuning.json": "memstow.Registry(path).find_or_register('x' * 50 * count, [int])",
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_process_that_is_killed_while_it_writes_leaves_the_last_file_whole(name, tmp_path):
    # The kernel kills it at the write that passes the limit.
    program = f"""
import resource, signal, sys, memstow
path, count = sys.argv[1], int(sys.argv[2])
trace = memstow.Trace([memstow.Buffer(64, i, i + 2) for i in range(count)])
if count > 10:
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
{WRITERS[name]}
"""
    path = tmp_path / name
    succeed(sys.executable, "-B", "-c", program, path, 3)
    before = path.read_bytes()
    assert run(sys.executable, "-B", "-c", program, path, 1000).returncode == -signal.SIGXFSZ
    assert [each.stat().st_size for each in tmp_path.glob(".memstow-*")] == [2000]
    assert path.read_bytes() == before
    if name == "trace.json":
        assert len(memstow.load(path).buffers) == 3
