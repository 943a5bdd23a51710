"""Settings given on a command line one by one, outside any file."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from secure_fl.config.conform import Converter, is_section, options_of
from secure_fl.config.reader import list_mistakes
from secure_fl.config.yaml import Malformed, parse
from secure_fl.errors import InputError


def read_values(model: type[BaseModel], texts: Mapping[str, str], place: str) -> dict[str, Any]:
    """Read each value as the type of its dotted key. `model` itself will refuse an unknown key."""
    converter, values = Converter(model), {}
    for key, text in texts.items():
        annotation: Any = model
        for name in (path := tuple(key.split("."))):
            sections = [option for option in options_of(annotation) if is_section(option)]
            info = sections[0].model_fields.get(name) if sections else None
            annotation = info.annotation if info else Any
        if annotation is Any and text.strip().casefold() in ("yes", "no", "on", "off"):
            raise InputError(f"{place}: {key}: is unclear. Write `true` or `false`, or quote it.")
        try:
            values[key] = converter.convert(parse(text, place), annotation, path)
        except Malformed as error:
            raise InputError(f"{place}: {key}: {error}.") from None
    if converter.mistakes:
        converter.places.clear()
        raise InputError(list_mistakes(place, converter))
    return values
