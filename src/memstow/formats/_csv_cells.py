"""Parses numbers as spreadsheets write them, and escapes names that look like formulas."""

import math
import re
from decimal import Decimal
from fractions import Fraction

from memstow._sizes import parse_size
from memstow._text import quoted

_FORMULA = re.compile(r"'*[=+\-@#\t\r]")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[,.' _’])\d{3}(?:(?P=mark)\d{3})*")  # noqa: RUF001
_SCIENTIFIC = re.compile(r"\d+(?:[.,]\d+)?e\+?\d{1,3}", re.IGNORECASE)


def escape_formula(name: str) -> str:
    """Adds an apostrophe to a name that a spreadsheet would run as a formula.

    It also keeps a row that starts with # from passing for a comment.
    """
    return f"'{name}" if _FORMULA.match(name) else name


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def parse_whole_number(cell: str, column: str, delimiter: str) -> int:
    """Parses a cell as an integer. Raises ValueError, with the cause, if there is any doubt."""
    text = " ".join(cell.split()).lstrip("'").replace("\N{MINUS SIGN}", "-")
    if not text:
        raise ValueError(f"{column} is empty")
    if len(text) > 60:
        raise ValueError(f"{column} {quoted(cell)} overflows 64 bits, or is not a number")
    sign = -1 if text[0] == "-" else 1
    digits = text[1:] if text[0] in "+-" else text
    # Three zeros after a lone mark could be decimals or thousands.
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", digits) and not ("," in digits and delimiter == ","):
        raise ValueError(f"{column} {quoted(cell)} is ambiguous; write it with digits alone")
    if not _GROUPED.fullmatch(digits):
        digits = re.sub(r"[.,]0*$", "", digits)
    if digits.isdecimal():
        return sign * int(digits)
    if _GROUPED.fullmatch(digits):
        return sign * int(re.sub(r"\D", "", digits))
    if _SCIENTIFIC.fullmatch(digits):
        number = Decimal(digits.replace(",", "."))
        if int(number.as_tuple().exponent) <= 0 and number == int(number):
            return sign * int(number)
        raise ValueError(f"{column} {quoted(cell)} may have been rounded; write all its digits")
    raise ValueError(f"{column} {quoted(cell)} is not a whole number")


def parse_size_cell(cell: str, unit: int, delimiter: str) -> int:
    """Parses a cell as bytes, in the column's `unit` unless the cell names its own.

    A unit above bytes allows fractions.
    """
    text = " ".join(cell.split())
    if re.fullmatch(r"[\d.]+ ?[KMGTPBkmgtpb][A-Za-z]*", text):
        return parse_size(text)
    if unit > 1 and re.fullmatch(r"\d{1,20}[.,]\d{1,20}", text):
        if _GROUPED.fullmatch(text) and delimiter != ",":
            raise ValueError(f"size {quoted(cell)} is ambiguous; write it in bytes")
        if "." in text or delimiter != ",":
            return math.ceil(Fraction(text.replace(",", ".")) * unit)
    return parse_whole_number(cell, "size", delimiter) * unit
