"""Reads files as people save them: compressed, piped, or in any of the usual encodings."""

import gzip
import io
import json
import os
import warnings
import zlib
from typing import IO, Any

import charset_normalizer

from memstow._errors import FormatError, InputWarning
from memstow._paths import FilePath
from memstow._sizes import format_size, parse_size

_LIMIT_VARIABLE = "MEMSTOW_MAX_FILE_SIZE"
_DEFAULT_LIMIT = "2GiB"
_CHUNK_BYTES = 2**22
_TRUSTED_BYTES = 2**27


def open_seekable(path: FilePath) -> IO[bytes]:
    """Opens a file or a pipe, and undoes gzip."""
    file: IO[bytes] = open(path, "rb")  # noqa: SIM115
    if not file.seekable():
        with file:
            file = io.BytesIO(_read_chunks(file, keep_bytes=size_limit())[0])
    is_gzip = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if not is_gzip:
        return file
    try:
        with file, gzip.GzipFile(fileobj=file) as stream:
            return io.BytesIO(read_limited(stream))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise FormatError(f"the gzip data is cut off or damaged ({error})") from None


def read_text(path: FilePath) -> str:
    """Reads a whole file as text, whatever its compression and encoding."""
    with open_seekable(path) as file:
        return decode(read_limited(file))


def size_limit() -> int:
    return parse_size(os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT, _LIMIT_VARIABLE)


def read_limited(stream: IO[bytes] | gzip.GzipFile) -> bytes:
    """Reads a whole stream, or raises if it is over the size limit.

    A large stream is measured before it is kept, so that a decompression bomb cannot fill memory.
    """
    data, size = _read_chunks(stream, keep_bytes=_TRUSTED_BYTES)
    if size == len(data):
        return data
    stream.seek(0)
    return stream.read(size)


def _read_chunks(stream: IO[bytes] | gzip.GzipFile, keep_bytes: int) -> tuple[bytes, int]:
    """Reads to the end. Returns the chunks that fit in `keep_bytes`, and the total size."""
    limit, size, chunks = size_limit(), 0, []
    while chunk := stream.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > limit:
            raise FormatError(
                f"it is over the limit of {format_size(limit)}; {_LIMIT_VARIABLE} raises it"
            )
        if size <= keep_bytes:
            chunks.append(chunk)
    return b"".join(chunks), size


def decode(data: bytes) -> str:
    """Unicode is read as it is. Any other encoding is a guess, and so comes with a warning."""
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        guess = charset_normalizer.from_bytes(data).best() if encoding == "utf-8" else None
        if guess is None:
            cause = f"byte {error.start}: the text is cut off or is not {encoding}"
            raise FormatError(cause) from None
    message = f"the text is not UTF-8, and was read as {guess.encoding}; check the names in it"
    warnings.warn(message, InputWarning, stacklevel=2)
    return str(guess)


def is_json(text: str) -> bool:
    """Whether the text looks like JSON, and not like a table whose title starts with a bracket."""
    start = "".join(text[:4096].split())
    return start.startswith(("{", "[{", "[[", "[]")) or start == "["


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        cut_off = error.pos >= len(text.rstrip()) - 5 or error.msg.startswith("Unterminated")
        verdict = "is cut off or ends wrongly" if cut_off else "is not valid"
        raise FormatError(
            f"line {error.lineno}, column {error.colno}: the JSON {verdict} ({error.msg})"
        ) from None
    except RecursionError:
        raise FormatError("the JSON is nested too deeply") from None
    except ValueError:
        raise FormatError("a number in the JSON has thousands of digits") from None


def require_version(document: dict[str, Any], newest: int) -> None:
    version = document.get("version")
    known = range(1, newest + 1)
    if version in (*known, *map(str, known)) and not isinstance(version, bool):
        return
    if type(version) is int and newest < version < 10**9:
        raise FormatError(f"it has format version {version}, which needs a newer memstow")
    raise FormatError(f'it needs "version": {newest}')
