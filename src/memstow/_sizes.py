"""Byte counts as people write and read them."""

import operator
import re
from fractions import Fraction
from typing import SupportsIndex

from memstow._errors import ArgumentError
from memstow._text import quoted

MAX_BYTES = 2**63 - 1

_SIZE = re.compile(
    r"(?P<number>(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e\+?\d{1,2})?)\s*"
    r"(?:(?P<prefix>[kmgtp])(?P<suffix>ib?|b)?|b|bytes?)?",
    re.ASCII | re.IGNORECASE,
)


def parse_size(size: SupportsIndex | float | str, name: str = "size") -> int:
    """Bytes from a number, or from text such as "512MiB" or "1.5 GB".

    kB, MB and GB are powers of 1000. KiB, MiB and GiB are powers of 1024, and so are K, M and G.
    """
    if type(size) is int and 0 <= size <= MAX_BYTES:
        return size
    count: int | None = None
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip()):
            base = 1000 if (match["suffix"] or "").lower() == "b" else 1024
            power = "kmgtp".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
            exact = Fraction(match["number"]) * base**power
            count = int(exact) if power or exact.denominator == 1 else None
    elif isinstance(size, float):
        # Less than a byte is surely meant as a fraction of something.
        count = int(size) if size == 0 or 1 <= abs(size) < float("inf") else None
    elif isinstance(size, SupportsIndex) and not isinstance(size, bool):
        count = operator.index(size)
    if count is None:
        raise ArgumentError(f'{name} must be bytes, or text such as "512MiB"; got {quoted(size)}')
    if not 0 <= count <= MAX_BYTES:
        raise ArgumentError(f"{name} must be between 0 and 2**63 - 1 bytes; got {quoted(size)}")
    return count


def parse_alignment(alignment: int | str) -> int:
    count = parse_size(alignment, "alignment")
    if count < 1:
        raise ArgumentError("alignment must be at least 1")
    return count


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def format_size(count: float) -> str:
    for unit, power in (("TiB", 4), ("GiB", 3), ("MiB", 2), ("KiB", 1)):
        if abs(count) >= 1024**power:
            return f"{count / 1024**power:.{2 if power > 2 else 1}f} {unit}"
    return f"{count:.0f} B"


def format_enough(count: int) -> str:
    """Formats a size, rounded up so that the text parses to at least `count` bytes."""
    for unit, power in (("MiB", 2), ("KiB", 1)):
        if count >= 1024**power:
            whole, tenths = divmod(-(-count * 10 // 1024**power), 10)
            return f"{whole}.{tenths} {unit}"
    return f"{count} B"
