import gzip
import json
import pickle

import pytest

import memstow
from example_files import snapshot
from memstow import Buffer, Trace
from processes import ROOT

SAMPLE = ROOT / "tests" / "samples" / "trace-v1.json"


def test_version_1_opens_whole_and_is_written_back_in_version_2(tmp_path):
    trace = memstow.load(SAMPLE)
    assert trace.buffers[1] == Buffer(131072, 1, 3, "1")
    assert (trace.name, trace.alignment, trace.origins[0]) == ("step", 64, "model.py:10")
    trace.save(tmp_path / "again.json")
    upgraded = json.loads(SAMPLE.read_text()) | {"version": 2, "phases": [], "refused": None}
    assert json.loads((tmp_path / "again.json").read_text()) == upgraded


def test_any_trace_survives_a_file(tmp_path):
    (tmp_path / "snapshot").write_bytes(pickle.dumps(snapshot()))
    recorded = memstow.load(tmp_path / "snapshot")
    assert max(total for _, total in recorded.reserved) == recorded.peak_reserved_bytes
    huge = Trace([Buffer(2**32 + 64, -5, 2**62, 'a "name",\n\ud800 é'), Buffer(2**31 + 1, 0, 1)])
    for trace in (recorded, huge, Trace([])):
        trace.save(tmp_path / "trace")
        assert memstow.load(tmp_path / "trace") == trace


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(json.dumps(json.loads(text), indent=2, sort_keys=True).encode()),
    ],
)
def test_a_file_that_was_saved_again_reads_alike(tmp_path, resave):
    (tmp_path / "trace").write_bytes(resave(SAMPLE.read_text()))
    assert memstow.load(tmp_path / "trace") == memstow.load(SAMPLE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "needs a newer memstow"),
        ({"buffers": None}, '"buffers" must be a list'),
        ({"buffers": [[1, 0]]}, r"buffers\[0\] is not"),
        ({"buffers": [[1, 0, 1], [-1, 0, 1]]}, "buffer 1.*negative"),
        ({"alignment": 0}, "alignment"),
        ({"reserved": [3]}, "pairs"),
    ],
)
def test_faults_are_named(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(memstow.FormatError, match=f"bad.json: .*{message}"):
        memstow.load(tmp_path / "bad.json")


def test_the_sample_of_version_2_has_categories_modules_and_a_refusal(tmp_path):
    sample = SAMPLE.with_name("trace-v2.json")
    trace = memstow.load(sample)
    assert trace.categories == ("weights", "weights", "activations", "temporaries")
    assert (trace.modules[1], trace.phases[0], trace.refused) == ("Net.layers.1", (2, "forward"), 3)
    trace.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == sample.read_text()
    for old, new, words in [
        ('"weights"', '"wieghts"', "wieghts"),
        ('"refused": 3', '"refused": 4', "refused"),
    ]:
        (tmp_path / "bad.json").write_text(sample.read_text().replace(old, new))
        with pytest.raises(memstow.FormatError, match=words):
            memstow.load(tmp_path / "bad.json")
