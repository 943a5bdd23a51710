"""YAML as a tree of text, within limits.

YAML's own guesses are not made (`no` as false, `010` as 8, `1e-5` as text, `1:30` as 90): the
schema says what each value is.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import yaml

from secure_fl.config.text import plain_lines

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_TOO_MUCH = (
    f"past the limit of {MAX_DEPTH} levels and {MAX_VALUES:,} values, counting what aliases "
    "repeat. Simplify it"
)
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ["str", "int", "float", "bool", "null", "seq", "map"]
}
_ODD_SPACES = re.compile(r"(?m)(?:^|(?<=[:,-]))[ \u00a0\u202f]+")


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: str
    """`line 3`, or `--set`."""
    quoted: bool = False

    def copy(self) -> "Node":
        if isinstance(self.value, dict):
            return Node({key: node.copy() for key, node in self.value.items()}, self.place)
        if isinstance(self.value, list):
            return Node([node.copy() for node in self.value], self.place)
        return Node(self.value, self.place, self.quoted)


class Malformed(Exception):
    """The text is not valid YAML, or is past a limit. The message gives cause and remedy."""

    def __init__(self, place: str, message: str) -> None:
        super().__init__(message)
        self.place = place


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], place: str | None) -> None:
        self._events = events
        self._fixed_place = place
        self._anchors: dict[str, Node] = {}
        self._values = 0

    def _place(self, event: yaml.Event) -> str:
        return self._fixed_place or f"line {event.start_mark.line + 1 if event.start_mark else 1}"

    def _count(self, place: str, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise Malformed(place, _TOO_MUCH)

    def documents(self) -> Iterator[Node]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, 1)).value != "":
                yield node

    def _node(self, event: yaml.Event, depth: int) -> Node:
        place = self._place(event)
        self._count(place, depth)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), place, depth)
        if (tag := getattr(event, "tag", None)) and tag not in _PLAIN_TAGS:
            raise Malformed(place, f"the tag {tag!r} is not supported. Write a plain value")
        if isinstance(event, yaml.ScalarEvent):
            node = _scalar(event, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(list(self._children(depth)), place)
        else:
            node = Node(self._mapping(depth), place)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _alias(self, anchor: str, place: str, depth: int) -> Node:
        if anchor not in self._anchors:
            raise Malformed(
                place,
                f"*{anchor} refers to nothing complete above. If it is text, put it in quotes",
            )
        pending = [(self._anchors[anchor], depth)]
        while pending:
            node, level = pending.pop()
            self._count(place, level)
            if not isinstance(node.value, str):
                inner = node.value.values() if isinstance(node.value, dict) else node.value
                pending += [(child, level + 1) for child in inner]
        return self._anchors[anchor].copy()

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        children = self._children(depth)
        for key, node in zip(children, children, strict=True):
            if not isinstance(key.value, str):
                raise Malformed(key.place, "a key is a list or a mapping. Write a name")
            if key.value in own:
                raise Malformed(
                    key.place,
                    f"`{key.value}` is set twice, also on {own[key.value].place}. Keep one",
                )
            own[key.value] = Node(node.value, key.place, node.quoted)
        return _inherited(own.pop("<<")) | own if "<<" in own else own


def _inherited(node: Node) -> dict[str, Node]:
    merged: dict[str, Node] = {}
    for parent in node.value if isinstance(node.value, list) else [node]:
        if not isinstance(parent.value, dict):
            raise Malformed(node.place, "`<<` takes mappings. Write `<<: *name`")
        merged = parent.value | merged
    return merged


def _scalar(event: yaml.ScalarEvent, place: str) -> Node:
    text, start, end = event.value.strip(), event.start_mark, event.end_mark
    if re.search("[\0\ud800-\udfff]", text):
        raise Malformed(place, "a value holds a character that is not text. Remove it")
    if event.style or event.tag == "tag:yaml.org,2002:str":
        return Node(text, place, quoted=True)
    if start and end and start.line != end.line and " - " in text:
        raise Malformed(place, "a list's items are indented unevenly. Line up their dashes")
    typographic = re.fullmatch("[\u201c\u201e\u2018](.*)[\u201d\u201c\u2019]", text)
    return Node(typographic[1], place, quoted=True) if typographic else Node(text, place)


def _syntax_error(error: Exception, text: str, place: str | None) -> Malformed:
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    if mark is None:
        return Malformed(place or "", "holds a control character. Save it as plain text")
    line = [*text.split("\n"), ""][min(mark.line, text.count("\n") + 1)]
    remedy = "Check the indentation, brackets and quotes, and the space after each colon"
    if "\t" in line:
        remedy = "Use spaces, not tabs"
    elif line.startswith("```"):
        remedy = "Remove the ``` lines"
    elif "\\" in line:
        remedy = "Write paths with / or in single quotes"
    elif opened and opened.line != mark.line and not place:
        remedy += f", from line {opened.line + 1} on"
    problem = getattr(error, "problem", None) or "cannot be parsed"
    if "nesting depth" in problem:  # libyaml's own limit, which it can reach while looking ahead.
        return Malformed(place or f"line {mark.line + 1}", _TOO_MUCH)
    return Malformed(place or f"line {mark.line + 1}", f"not valid YAML ({problem}). {remedy}")


def parse(text: str, place: str | None = None) -> Node:
    """Parse one document. If `place` is given, mistakes name it in place of a line."""
    # Text pasted from a web page or a word processor is indented with no-break spaces.
    text = _ODD_SPACES.sub(lambda spaces: " " * len(spaces[0]), plain_lines(text))
    try:
        documents = list(_Builder(yaml.parse(text, _LOADER), place).documents())
    except (yaml.YAMLError, UnicodeError) as error:
        raise _syntax_error(error, text, place) from None
    if len(documents) > 1:
        raise Malformed(documents[1].place, "a second document starts here. Remove the `---`")
    return documents[0] if documents else Node("", place or "line 1")
