"""Text as people save and type it."""

import codecs
import re
import unicodedata

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or an archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or a document",
    b"\x1f\x8b": "a compressed file",
    b"{\\rtf": "rich text",
}


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    start = content[:200]
    for encoding, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > len(start) / 4:
            return encoding
    return "utf-8"


def decode(content: bytes) -> str:
    """Unicode in any encoding, else Windows-1252. Raises `ValueError` with the cause."""
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise ValueError(f"is {kind}, not plain text")
    encoding = _encoding(content)
    for attempt in (encoding, "cp1252") if encoding == "utf-8" else (encoding,):
        try:
            text = content.decode(attempt).rstrip("\x1a\0")
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    raise ValueError("is not text in a known encoding")


def fold(text: str) -> str:
    """A name without the differences that people and spreadsheets make by accident."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fold_id(text: str) -> str:
    """As `fold`, and 7, 007 and 7.0 are the same."""
    folded = fold(text)
    number = re.fullmatch(r"([0-9]+)(?:[.,]0+)?", folded)
    return (number[1].lstrip("0") or "0") if number else folded
