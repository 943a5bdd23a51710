"""What every section of the configuration has in common."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Key = tuple[str | int, ...]


def spell(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).lstrip(".")


class Section(BaseModel):
    """Frozen, and refuses unknown keys, NaN and infinity. Field docstrings feed the reference."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    def with_defaults(self, **values: object) -> Self:
        """Return a copy that has `values` where this section states none. They stay unstated."""
        stated = self.model_fields_set
        defaults = {key: value for key, value in values.items() if key not in stated}
        return self.model_construct(set(stated), **dict(self) | defaults)

    def dependent_defaults(self, prefix: str = "") -> Iterator[str]:
        """Yield `key=value` for each default that the study's other settings chose."""
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Section):
                yield from value.dependent_defaults(f"{prefix}{name}.")
            elif name not in self.model_fields_set and value != field.default:
                yield f"{prefix}{name}={'null' if value is None else value}"
