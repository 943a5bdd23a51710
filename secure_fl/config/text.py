"""Text as people save and type it."""

import json
import re
import unicodedata
from contextlib import suppress


def decode(content: bytes) -> str:
    """Read Unicode, or else Windows-1252. Raises `ValueError` if it is neither."""
    encoding = json.detect_encoding(content)
    for attempt in [encoding, "cp1252"] if encoding == "utf-8" else [encoding]:
        with suppress(UnicodeError):
            return content.decode(attempt)
    raise ValueError("is not plain text in Unicode or Windows-1252")


def plain_lines(text: str) -> str:
    """End each line with a line feed, and drop the marks that joining files leaves behind."""
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a\0")


def visible(text: str) -> str:
    """Spell out what would steer a terminal or reverse the direction of text. Lines stay lines."""
    acting = "[\0-\t\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(acting, lambda found: ascii(found[0])[1:-1], text)


def fold(text: str) -> str:
    """Return a name without the differences that people and spreadsheets make by accident."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_id(text: str) -> str:
    """Like `fold`, but 7, 007 and 7.0 also give the same result."""
    folded = fold(text)
    number = re.fullmatch(r"([0-9]+)(?:[.,]0+)?", folded)
    return (number[1].lstrip("0") or "0") if number else folded
