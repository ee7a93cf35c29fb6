"""CUDA streams, as any framework passes them."""

from memstow._errors import ArgumentError
from memstow._text import quoted
from memstow.runtime._devices import Device

DEFAULT_STREAM = 1

# Stream objects are kept for the life of the process. CuPy destroys a stream along with its object,
# and the driver is still asked about the stream at each free.
_objects: dict[int, object] = {}


def parse_stream(stream: object, device: Device) -> int:
    """The handle of a stream.

    Takes a handle, PyTorch's or CuPy's stream, or any object that follows CUDA's stream protocol.
    """
    if stream is None:
        return DEFAULT_STREAM
    if not device.is_cuda:
        raise ArgumentError(f"{device.name} has no streams; got stream={quoted(stream)}")
    if describe := getattr(stream, "__cuda_stream__", None):
        handle = describe()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise ArgumentError(f"stream must be a CUDA stream or its handle; got {quoted(stream)}")
    if stream is not handle:
        _objects[handle] = stream
    return handle or DEFAULT_STREAM
