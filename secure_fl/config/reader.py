"""The one reader of YAML that people write: studies and policies."""

import re
from pathlib import Path

from secure_fl.config.base import spell
from secure_fl.config.conform import Converter
from secure_fl.config.text import decode
from secure_fl.config.yaml import MAX_BYTES, Malformed, Node, parse
from secure_fl.errors import InputError

_MISTAKES_SHOWN = 20


def read_tree(path: Path, error: type[InputError], command: str) -> Node:
    """Parse a file of `key: value` settings. `command` is the one that writes such a file."""
    start = f"`secure-fl {command}` writes a file to start from."
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as cause:
        raise error(f"{path}: {cause.strerror}. {start}") from None
    if len(content) > MAX_BYTES:
        raise error(f"{path}: is past the limit of 1 MiB. Is it the right file?")
    try:
        root = parse(decode(content))
    except ValueError as cause:
        raise error(f"{path}: {cause}. Save it as YAML in UTF-8.") from None
    except Malformed as cause:
        raise error(": ".join(filter(None, [str(path), cause.place, f"{cause}."]))) from None
    if not isinstance(root.value, dict):
        raise error(f"{path}: holds no `key: value` settings. {start}")
    return root


def list_mistakes(source: Path | str, converter: Converter) -> str:
    """Give a line for each mistake: the file, the key, the cause, the remedy and the line."""
    lines = []
    for key, message in list(converter.mistakes.items())[:_MISTAKES_SHOWN]:
        place = f" ({converter.places[key]})" if key and key in converter.places else ""
        # A check of a whole section starts its message with the key that it means.
        inner = re.match(r"([a-z_.]+): (.*)", message, re.DOTALL)
        key, message = ((*key, inner[1]), inner[2]) if inner else (key, message)
        text = ": ".join(filter(None, [str(source), spell(key)[:200], message]))
        lines.append(text + "." * (text[-1] not in ".?") + place)
    if (more := len(converter.mistakes) - _MISTAKES_SHOWN) > 0:
        lines.append(f"and {more} more")
    return "\n".join(lines)
