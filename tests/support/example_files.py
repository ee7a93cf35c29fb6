"""The contents of small ONNX models, memory snapshots and profiler traces."""

import onnx.parser

HEADER = '<ir_version: 9, opset_import: ["" : 18, "local" : 1, "com.microsoft" : 1]>\n'
# The reshape's target is computed from the input's shape, as exporters do.
HEADS = """
heads (float[batch, length, 8] x) => (float[batch, length, 2, 4] y, float[batch, length, 2, 4] z)
<float[8] bias = {1, 2, 3, 4, 5, 6, 7, 8}> {
    a = Add(x, bias)
    b = Relu(a)
    lead = Shape<end = 2>(b)
    tail = Constant<value_ints = [2, -1]>()
    target = Concat<axis = 0>(lead, tail)
    c = Reshape(b, target)
    y = Softmax(c)
    z = Identity(y)
}"""


def model_bytes(text=HEADS):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


FRAMES = [
    {"filename": "??", "line": 0},
    {"filename": "site-packages/torch/nn/linear.py", "line": 9},
    {"filename": "project/model.py", "line": 41},
]


def event(action, address, size):
    return {"action": action, "addr": address, "size": size, "stream": 0, "frames": FRAMES}


def snapshot():
    """Truncated: 100 bytes are live throughout, and 50 more until the history frees them."""
    history = [
        event("alloc", 1024, 300),
        event("free_requested", 512, 50),
        event("free_requested", 1024, 300),
        event("segment_alloc", 9000, 1000),
        event("alloc", 9000, 700),
        event("free_completed", 512, 50),
        event("free_completed", 1024, 300),
        {"action": "snapshot", "size": 10**9},
        event("alloc", 1024, 20),
        event("free_requested", 9000, 700),
        event("free_completed", 9000, 700),
        event("segment_free", 9000, 1000),
    ]
    blocks = [
        {"size": 512, "requested_size": 100, "state": "active_allocated"},
        {"size": 512, "requested_size": 50, "state": "inactive"},
        {"size": 512, "requested_size": 20, "state": "active_pending_free"},
    ]
    segment = {"device": 1, "address": 0, "total_size": 2048, "blocks": blocks, "pool": (0, 0)}
    return {"segments": [segment], "device_traces": [[event("alloc", 0, 7)], history], "more": 1.5}


def chrome_trace():
    def memory(ts, address, change, total, kind=1):
        arguments = {"Addr": address, "Bytes": change, "Total Allocated": total}
        arguments |= {"Total Reserved": 9000, "Device Type": kind, "Device Id": 0}
        return {"name": "[memory]", "ph": "i", "ts": ts, "args": arguments}

    events = [memory(3.5, 8, -512, 3072), memory(1, 16, 1024, 3584), memory(4, 16, -1024, 2048)]
    return {"traceEvents": [{"name": "aten::add"}, *events, memory(2, 1, 64, 64, kind=0)]}
