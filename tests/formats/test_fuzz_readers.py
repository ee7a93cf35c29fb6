"""Damaged files of every kind give a sound plan or one line of error, and never anything else."""

import copy
import gzip
import io
import json
import os
import pickle
import random
import warnings
import zipfile

import pytest

import memstow
from example_files import chrome_trace, model_bytes, snapshot
from processes import ROOT

SAMPLES = ROOT / "tests" / "samples"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**63,
    2**70,
    1.5,
    float("nan"),
    "",
    "a\nb",
    "x",
    [],
    [[]],
    {},
    [{}],
]


def damage_bytes(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 5))):
        at = chance.randrange(len(data) + 1)
        end = chance.choice((at, at + 1, at + 1, at + 1, at + 8, len(data)))
        source = chance.randrange(len(data) + 1)
        data[at:end] = chance.choice(
            (b"", chance.randbytes(1), b"-", b"\xff" * 4, data[source : source + 9])
        )
    return bytes(data)


def damage_tree(chance, document):
    document = copy.deepcopy(document)
    places, pending = [], [document]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            pending += [node[key]] if isinstance(node[key], dict | list) else []
    (node, key), (other, other_key) = chance.choices(places, k=2)
    if chance.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(chance.choice([*ODD_VALUES, *[other[other_key]] * 6]))
    return document


def as_json(document):
    return json.dumps(document).encode()


def as_archive(document):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("m/models/model.json"), as_json(document))
    return content.getvalue()


def exported_program(path):
    import torch
    from test_read_export import Tricky, export

    export(path.with_suffix(".pt2"), Tricky(), torch.ones(6, 8))
    with zipfile.ZipFile(path.with_suffix(".pt2")) as archive:
        return json.loads(archive.read(f"{path.name}/models/model.json"))


def stored(name):
    return json.loads((SAMPLES / name).read_text())


# Each gives a document, and the function that makes a file of it.
KINDS = {
    "csv": lambda _: ((SAMPLES / "buffers.csv").read_bytes(), bytes),
    "gzip": lambda _: (gzip.compress((SAMPLES / "buffers.csv").read_bytes(), mtime=0), bytes),
    "onnx": lambda _: (model_bytes(), bytes),
    "graph": lambda _: (stored("graph-v1.json"), as_json),
    "trace": lambda _: (stored("trace-v1.json"), as_json),
    "snapshot": lambda _: (snapshot(), pickle.dumps),
    "chrome": lambda _: (chrome_trace(), as_json),
    "export": lambda path: (exported_program(path), as_archive),
    "plan": lambda _: (stored("plan-v1.json"), as_json),
    "plan of buckets": lambda _: (stored("bucket-plan-v1.json"), as_json),
    "plan as csv": lambda _: ((SAMPLES / "plan.csv").read_bytes(), bytes),
}


@pytest.mark.filterwarnings("ignore::memstow.InputWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files(tmp_path, kind):
    path, chance, messages = tmp_path / "file", random.Random(kind), []
    document, serialise = KINDS[kind](path)
    graph = memstow.load(SAMPLES / "graph-v1.json")

    def use(content):
        path.write_bytes(content)
        if kind.startswith("plan"):
            memstow.check(graph, path)
        else:
            with warnings.catch_warnings(action="ignore"):
                source = memstow.load(path, {"batch": 2, "length": 3})
            str(memstow.plan(source, timeout=0.1))

    use(serialise(document))
    for turn in range(ROUNDS):
        try:
            if turn % 2 and serialise is not bytes:
                use(serialise(damage_tree(chance, document)))
            else:
                use(damage_bytes(chance, serialise(document)))
        except memstow.PlanError:
            assert kind.startswith("plan")
        except (memstow.FormatError, memstow.ArgumentError) as error:
            messages.append(str(error))
    assert len(messages) > ROUNDS / 4
    assert all(message.isprintable() and len(message) < 3000 for message in messages)
