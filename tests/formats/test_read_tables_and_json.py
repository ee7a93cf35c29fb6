"""Buffer CSV and graph JSON, as people save them and as they get them wrong."""

import gzip
import json
import os

import pytest

import memstow
from memstow import Buffer
from processes import ROOT

SAMPLES = ROOT / "tests" / "samples"
CLEAN = (SAMPLES / "buffers.csv").read_text()
GRAPH = (SAMPLES / "graph-v1.json").read_text()
EXPECTED = (
    Buffer(4096, 0, 3, "in"),
    Buffer(12288, 2, 6, "hidden"),
    Buffer(300, 1, 9, "mask"),
    Buffer(2048, 5, 9, "out"),
)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return memstow.load(path)

    return write_and_load


def by_line(change):
    return "\n".join(map(change, CLEAN.splitlines()))


TABLES = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "header case": CLEAN.replace("id,lower,upper,size", "ID,Lower,UPPER,Size (bytes)"),
    "column order": by_line(lambda line: ",".join(line.split(",")[::-1])),
    "extra columns": by_line(lambda line: f'note,{line},"a, b",'),
    "quoted": by_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "title": "[Draft] Sizes; run 3,,,\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n,,,\n\n  \n"),
    "total and comment": CLEAN + "Total,,,18732\n# the end\n",
    "every column summed": CLEAN + "# old,0,3,8\nTotal,8,27,18732\n",
    "joined files": CLEAN.replace("mask", "id,lower,upper,size\nmask"),
    "numbers": CLEAN.replace("12288", '"12,288"')
    .replace("4096", "4096.0")
    .replace("2048", "2 KiB"),
    "inclusive end": "id,start,end,size\nin,0,2,4096\nhidden,2,5,12288\nmask,1,8,300\nout,5,8,2048",
}


@pytest.mark.parametrize("form", TABLES)
def test_tables_as_people_save_them(load, form):
    assert load(TABLES[form]).buffers == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "title"),
    [("cp1252", "Größen"), ("cp1251", "Размеры буферов"), ("shift_jis", "バッファの大きさ")],
)
def test_text_that_is_not_unicode_is_read_with_a_warning(load, encoding, title):
    with pytest.warns(memstow.InputWarning, match=r"not UTF-8, and was read as \w+"):
        assert load(f"{title}\n{CLEAN}".encode(encoding)).buffers == EXPECTED


@pytest.mark.parametrize("name", ["sum", "Total"])
def test_a_buffer_may_be_called_sum(load, name):
    rows = f"id,lower,upper,size\na,0,2,64\nb,0,2,64\n{name},0,"
    assert load(rows + "3,128").buffers[-1] == Buffer(128, 0, 3, name)
    summed = load(rows + "4,128")
    assert len(summed.buffers) == 2
    assert summed.notes == ("line 4 holds the sums of those above, and is left out",)


def test_a_unit_in_the_heading(load):
    trace = load('lower,upper,size (KiB)\n0,1,1.125\n0,1,4 MiB\n0,1,"2,048"\n')
    assert [buffer.size for buffer in trace.buffers] == [1152, 4 * 2**20, 2 * 2**20]
    with pytest.raises(memstow.FormatError, match="ambiguous"):
        load("lower;upper;size (KiB)\n0;1;1.125\n")


def test_units_alignment_and_missing_ids(load):
    trace = load("lower,upper,size [KiB],alignment\n0,2,1,\n1,3,3,2048\n")
    assert trace.buffers == (Buffer(1024, 0, 2, "0"), Buffer(3072, 1, 3, "1"))
    assert all(offset % 2048 == 0 for offset in memstow.plan(trace).offsets.values())


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("", "empty"),
        (b"\x7fELF\0\0\1", "not buffer CSV"),
        ("id,lower,size\na,0,1", "missing: upper"),
        ("id,lower,upper,size,size\na,0,1,2,3", "two columns named size"),
        (CLEAN + "z,0,1,-4", "line 6: size -4 is negative"),
        (CLEAN + f"z,0,1,{2**63}", "line 6: .* overflows"),
        (CLEAN + f"z,0,1,{'9' * 5000}", "line 6: .* overflows"),
        (CLEAN + "z,3,3,4", "line 6: lower 3 is not below upper 3"),
        (CLEAN + "z,0,1", "line 6: .*cut off"),
        (CLEAN + "z,0,1,", "line 6: size is empty"),
        (CLEAN + "z,0,1,12,288", "line 6: 5 cells"),
        (CLEAN + "z,0,1,1.5", "not a whole number"),
        (CLEAN + "z,0,1,1.000", "ambiguous"),
        (CLEAN + "z,0,1,1.07E+09", "rounded"),
        (CLEAN + "in,0,1,1", "'in' is used twice"),
        (CLEAN.replace("\nmask", '\n"mask'), "cut off"),
        (gzip.compress(CLEAN.encode())[:-12], "gzip data is cut off"),
        (CLEAN.encode("utf-16")[:-1], "cut off"),
        (GRAPH[:300], r"line \d+, column \d+: the JSON is cut off"),
        ("// mine\n" + GRAPH, "text comes before"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": 1}', "memstow-graph"),
        (GRAPH.replace('"version": 1', '"version": 2'), "newer memstow"),
        (GRAPH.replace('"outputs": ["y"],\n', '"output": ["y"],'), "did you mean 'outputs'"),
        (GRAPH.replace('["x"], "outputs": ["a"]', '["y"], "outputs": ["a"]'), "cycle.*'fc'"),
        (
            GRAPH.replace('["side"], "outputs"', '["nope"], "outputs"'),
            "'log': unknown tensor 'nope'",
        ),
        (GRAPH.replace('["log"]', '["nope"]'), "unknown op 'nope'"),
        (GRAPH.replace('"y": 1024', '"y": -1'), "tensor 'y'.*-1"),
        (GRAPH.replace('"y": 1024', '"y": 1e30'), r"tensor 'y'.*2\*\*63"),
        (GRAPH.replace('"y": 1024', '"y": 1.5'), "whole number"),
        (GRAPH.replace('"b": 4096', '"b": 64'), "differ in size"),
        (GRAPH.replace('"outputs": ["side"]', '"outputs": ["a", "side"]'), "'fc' writes too"),
        (GRAPH.replace('"outputs": ["side"]', '"outputs": ["x", "side"]'), "graph's inputs"),
        (GRAPH.replace('"inputs": ["x"], "external"', '"inputs": [], "external"'), "no op writes"),
        (GRAPH.replace('"name": "log"', '"name": "fc"'), "two ops are named 'fc'"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_bad_files_get_one_line_that_names_the_cause(load, content, named):
    with pytest.raises(memstow.FormatError, match=f"input: .*{named}") as caught:
        load(content)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_json_as_windows_saves_it(load, encoding):
    with_own_keys = json.dumps({"comment": "mine", **json.loads(GRAPH)}, indent=1)
    assert load(with_own_keys.replace("\n", "\r\n").encode(encoding)) == load(GRAPH)


def test_the_size_limit_counts_decompressed_bytes(load, monkeypatch):
    monkeypatch.setenv("MEMSTOW_MAX_FILE_SIZE", "1MiB")
    with pytest.raises(memstow.FormatError, match=r"limit of 1\.0 MiB"):
        load(gzip.compress(CLEAN.encode() + b"\n" * 2**20))


def test_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(CLEAN.encode()))
    os.close(writing)
    assert memstow.load(f"/dev/fd/{reading}").buffers == EXPECTED
    os.close(reading)


def test_a_missing_file_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.csv") as caught:
        memstow.load(tmp_path / "nothing.csv")
    assert isinstance(caught.value, memstow.Error)


def test_a_dimension_that_the_file_lacks_is_pointed_out():
    with pytest.warns(memstow.InputWarning, match="batch"):
        memstow.load(SAMPLES / "graph-v1.json", {"batch": 8})
