"""YAML as a tree of text. The schema gives the types, so `no` can be a name and `1e-5` a number."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import yaml

from secure_fl.config.text import plain_lines

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**20, 32, 100_000

_TOO_MUCH = (
    f"past the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values, counting what aliases "
    "repeat. Simplify it"
)
_ODD_SPACES = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \u00a0\u202f]+")
_REMEDIES = {
    "\t": "Use spaces, not tabs",
    "```": "Remove the ``` lines",
    "\\": "Write paths with / or in single quotes",
    "*": "If it is text, put it in quotes",
    "": "Check the indentation, brackets and quotes, and the space after each colon",
}


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: str  # `line 3`, or `--set`
    quoted: bool = False


class Malformed(Exception):
    """The text is not valid YAML, or is past a limit. The message gives cause and remedy."""

    def __init__(self, place: str, message: str) -> None:
        super().__init__(message)
        self.place = place


class _Loader(yaml.composer.Composer, yaml.CBaseLoader):
    """Parses in C, which accepts tabs in JSON. Composes in Python, where nesting cannot crash."""

    DEFAULT_SCALAR_TAG = "plain"  # type: ignore[misc]  # so that `!!str` can be told apart

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        self.anchors = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # YAML lets an anchor's name be used again, and PyYAML does not.
        if not isinstance(event := self.peek_event(), yaml.AliasEvent):
            self.anchors.pop(getattr(event, "anchor", ""), None)
        return super().compose_node(parent, index)


def _tree(node: yaml.Node, fixed: str | None, values: Iterator[int], depth: int = 1) -> Node:
    """Copy out what aliases share, and refuse what PyYAML would let pass."""
    place = fixed or f"line {node.start_mark.line + 1}"
    if depth > MAX_DEPTH or next(values) > MAX_VALUES:
        raise Malformed(place, _TOO_MUCH)
    if not re.fullmatch("plain|tag:yaml.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
        raise Malformed(place, f"the tag {node.tag!r} is not supported. Write a plain value")
    if isinstance(node, yaml.ScalarNode):
        text, quoted = node.value.strip(), bool(node.style) or node.tag.endswith(":str")
        if re.search("[\0\ud800-\udfff]", text):
            raise Malformed(place, "a value holds a character that is not text. Remove it")
        if not quoted and node.start_mark.line != node.end_mark.line and " - " in text:
            raise Malformed(place, "a list's items are indented unevenly. Line up their dashes")
        curly = not quoted and re.fullmatch("[\u201c\u201e\u2018](.*)[\u201d\u201c\u2019]", text)
        return Node(curly[1], place, quoted=True) if curly else Node(text, place, quoted)
    if isinstance(node, yaml.SequenceNode):
        return Node([_tree(item, fixed, values, depth + 1) for item in node.value], place)
    own: dict[str, Node] = {}
    for pair in node.value:
        key, item = (_tree(each, fixed, values, depth + 1) for each in pair)
        if not isinstance(name := key.value, str):
            raise Malformed(key.place, "a key is a list or a mapping. Write a name")
        if name in own:
            raise Malformed(
                key.place, f"`{name}` is set twice, also on {own[name].place}. Keep one"
            )
        own[name] = Node(item.value, key.place, item.quoted)
    merged = own.pop("<<", Node([], place))
    for parent in merged.value if isinstance(merged.value, list) else [merged]:
        if not isinstance(parent.value, dict):
            raise Malformed(merged.place, "`<<` takes mappings. Write `<<: *name`")
        own = parent.value | own
    return Node(own, place)


def parse(text: str, place: str | None = None) -> Node:
    """Parse one document. If `place` is given, mistakes name it in place of a line."""
    # Text pasted from a web page or a word processor is indented with no-break spaces.
    text = _ODD_SPACES.sub(lambda spaces: " " * len(spaces[0]), plain_lines(text))
    try:
        trees = (_tree(each, place, count(1)) for each in yaml.compose_all(text, _Loader))
        documents = (tree for tree in trees if tree.value != "")
        first, second = next(documents, Node("", place or "line 1")), next(documents, None)
    except RecursionError:
        raise Malformed(place or "", _TOO_MUCH) from None
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml's own limit
            raise Malformed(place or "", _TOO_MUCH) from None
        start, end = (m.line + 1 if m else 0 for m in (error.context_mark, error.problem_mark))
        line = "".join(text.split("\n")[end - 1 : end])
        remedy = next(remedy for sign, remedy in _REMEDIES.items() if sign in line)
        since = f", {error.context} on line {start}" if start not in (0, end) and not place else ""
        message = f"not valid YAML ({error.problem}{since}). {remedy}"
        raise Malformed(place or f"line {end}", message) from None
    except (yaml.YAMLError, UnicodeError):
        raise Malformed(place or "", "holds a control character. Save it as plain text") from None
    if second:
        raise Malformed(second.place, "a second document starts here. Remove the `---`")
    return first
