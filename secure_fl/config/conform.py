"""Giving each value of a parsed file the type that the schema wants, and wording the mistakes."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from secure_fl.config.base import Key
from secure_fl.config.yaml import Node

_NULLS = ("null", "~")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WHOLE = re.compile(r"[-+]?[0-9]{1,30}")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WANTED = {int: "a whole number", float: "a number", bool: "`true` or `false`", str: "text"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


def options_of(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Annotated:
        return options_of(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options_of(member)]
    return [annotation]


def is_section(option: Any) -> bool:
    return get_origin(option) is None and isinstance(option, type) and issubclass(option, BaseModel)


def _all_keys(model: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, info in model.model_fields.items():
        yield prefix + name
        for option in options_of(info.annotation):
            listed = get_origin(option) is tuple
            if is_section(inner := get_args(option)[0] if listed else option):
                yield from _all_keys(inner, f"{prefix}{name}{'[N]' * listed}.")


def _closest(word: str, choices: Iterable[str]) -> str:
    return "".join(difflib.get_close_matches(word.casefold()[:100], list(choices), 1, 0.75))


def _short(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _number(text: str) -> int | float | None:
    text = re.sub(r"(?<=[0-9])_(?=[0-9])", "", text.replace("\u2212", "-"))
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _REAL.fullmatch(text) else None


def _untyped(node: Node) -> Any:
    """Read a value that the schema gives no type, by the rules of YAML 1.2."""
    if isinstance(node.value, dict):
        return {key: _untyped(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_untyped(child) for child in node.value]
    if node.quoted:
        return node.value
    words = {"true": True, "false": False, "": None, **dict.fromkeys(_NULLS)}
    number = _number(node.value)
    return words.get(node.value.lower(), node.value if number is None else number)


def _wanted(options: list[Any]) -> str:
    kinds = []
    for option in options:
        if get_origin(option) is Literal:
            kinds += [f"`{choice}`" for choice in get_args(option)]
        elif get_origin(option) is tuple:
            kinds.append("a list, as `[a, b]`")
        elif get_origin(option) is dict or is_section(option):
            kinds.append("a mapping, as `{key: value}`")
        elif option in _WANTED:
            kinds.append(_WANTED[option])
    return " or ".join(filter(None, [", ".join(kinds[:-1]), *kinds[-1:]]))


@dataclass
class Converter:
    """Converts a parsed file to the schema's types, and collects every mistake on the way."""

    root: type[BaseModel]
    mistakes: dict[Key, str] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    _wants: dict[Key, str] = field(default_factory=dict)

    def convert(self, node: Node, annotation: Any, key: Key = ()) -> Any:
        options = options_of(annotation)
        self.places[key], self._wants[key] = node.place, _wanted(options)
        if not self._wants[key]:
            return _untyped(node)
        if isinstance(node.value, str):
            return self._scalar(node.value, node.quoted, options, key)
        for option in options:
            if isinstance(node.value, list) and get_origin(option) is tuple:
                item = get_args(option)[0]
                return [self.convert(n, item, (*key, i)) for i, n in enumerate(node.value)]
            if isinstance(node.value, dict) and is_section(option):
                return self._section(node.value, option, key)
            if isinstance(node.value, dict) and get_origin(option) is dict:
                return self._table(node.value, get_args(option), key)
        kind = "a list" if isinstance(node.value, list) else "a mapping"
        self.mistakes[key] = f"is {kind}. Write {self._wants[key]}"
        return None

    def _table(self, nodes: dict[str, Node], kinds: tuple[Any, ...], key: Key) -> dict[Any, Any]:
        table: dict[int | str, Any] = {}
        for text, node in nodes.items():
            name = int(text) if int in options_of(kinds[0]) and _WHOLE.fullmatch(text) else text
            if name in table:
                self.mistakes[(*key, text)] = "is set twice. Keep one"
            table[name] = self.convert(node, kinds[1], (*key, text))
        return table

    def _section(self, nodes: dict[str, Node], model: type[BaseModel], key: Key) -> dict[str, Any]:
        section = {}
        for written, node in nodes.items():
            name = written.casefold()
            if name in section:
                self.mistakes[(*key, name)] = "is set twice, in different letter case. Keep one"
            elif info := model.model_fields.get(name):
                section[name] = self.convert(node, info.annotation, (*key, name))
            else:
                self.places[(*key, written)] = node.place
                self.mistakes[(*key, written)] = f"is not a setting. {self._hint(name, model)}"
        return section

    def _hint(self, name: str, model: type[BaseModel]) -> str:
        if name[:1].isdecimal():
            return "If it is the end of a number, write that with a point, as `0.5`"
        if ":" in name:
            return "Put a space after the colon"
        keys = sorted(_all_keys(self.root), key=len)
        elsewhere = [key for key in keys if name in (key, key.rpartition(".")[2])]
        if "." in name and elsewhere:
            return "Nest it, as `{}: {{{}: ...}}`".format(*name.split(".", 1))
        meant = [_closest(name, model.model_fields), *elsewhere[:1]]
        if any(meant):
            return "Did you mean " + " or ".join(f"`{key}`" for key in meant if key) + "?"
        return "Remove it, or use one of: " + ", ".join(model.model_fields)

    def _scalar(self, text: str, quoted: bool, options: list[Any], key: Key) -> Any:
        word = text.casefold()
        choices = {str(c): c for o in options if get_origin(o) is Literal for c in get_args(o)}
        number = _number(text)
        if not text:
            # An empty `dp:` must not quietly mean no privacy.
            self.mistakes[key] = f"has no value. Write {self._wants[key]}, or remove the key"
        elif word in _NULLS and not quoted and NoneType in options:
            return None
        elif word in choices:
            return choices[word]
        elif bool in options and word in _TRUTHS:
            return _TRUTHS[word]
        elif number is not None and float in options:
            return number
        elif int in options and number is not None and re.fullmatch(r"[^.eE]+(\.0)?", text):
            return _number(text.removesuffix(".0"))
        elif str in options or any(is_section(o) or get_origin(o) is tuple for o in options):
            return text  # Some lists and mappings have a short form; the schema knows which.
        else:
            meant = _closest(text, choices)
            hint = f". Did you mean `{meant}`?" if meant else ""
            self.mistakes[key] = f"cannot be {_short(text)}. Write {self._wants[key]}{hint}"
        return None

    def add(self, error: ValidationError) -> None:
        """Add the schema's errors, except for values that already have a mistake."""
        own = set(self.mistakes)
        for details in error.errors():
            key, kind = details["loc"], details["type"]
            # Cut off the names that pydantic adds for the members of a union.
            while kind != "missing" and key and key not in self.places:
                key = key[:-1]
            follows = kind == "too_short" and any(k[: len(key)] == key for k in self.mistakes)
            if not follows and not any(key[:length] in own for length in range(len(key) + 1)):
                self.mistakes.setdefault(key, self._explain(details, key))

    def _explain(self, details: ErrorDetails, key: Key) -> str:
        kind, context, value = details["type"], details.get("ctx", {}), details["input"]
        if kind == "value_error":
            return str(context["error"])
        if kind == "missing":
            return "is missing. Add it"
        if bound := next((name for name in _BOUNDS if name in context), None):
            return f"cannot be {value}. Write a value that is {_BOUNDS[bound]} {context[bound]}"
        if kind in ("too_short", "too_long"):
            limit = "at least {min_length}" if kind == "too_short" else "at most {max_length}"
            return f"has {len(value)} item(s). Give {limit.format(**context)}"
        if kind == "string_pattern_mismatch" and {"name", "site", "[key]"} & set(details["loc"]):
            return (
                f"cannot be {_short(value)}. Use up to 63 letters, digits, `-` and `_`, "
                "beginning with a letter or a digit"
            )
        if kind == "literal_error":
            return f"cannot be {_short(str(value))}. Write {context['expected']}"
        if kind.endswith("_type") and self._wants.get(key):
            return f"cannot be {_short(str(value))}. Write {self._wants[key]}"
        return f"{details['msg'].replace('Input should', 'must')}. Correct it"
