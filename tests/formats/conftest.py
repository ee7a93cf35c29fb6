import pytest

import memstow
from example_files import model_bytes


@pytest.fixture
def load_onnx(tmp_path):
    """Loads a model, or a graph in ONNX's text syntax, with the dimensions given as keywords."""

    def write_and_load(model, **dims):
        content = model_bytes(model) if isinstance(model, str) else model.SerializeToString()
        (tmp_path / "model").write_bytes(content)
        return memstow.load(tmp_path / "model", dims)

    return write_and_load
