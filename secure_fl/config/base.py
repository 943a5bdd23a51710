"""What every section of the configuration has in common."""

from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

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


def _listed(value: object) -> object:
    return (value,) if isinstance(value, int | str | dict | Section) else value


ONE_OR_MORE = BeforeValidator(_listed)
"""Marks a list for which a single value may stand."""
