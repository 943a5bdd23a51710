"""What may change when a run is resumed: its sites, its batch or, once finished, its length."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from secure_fl.config.agreed import WITHHELD, AnyStudy, Study
from secure_fl.errors import ConfigError

_GROUPING = ("cohort_size", "cohorts", "allow_peer_visibility")
BATCH = "training.batch_size"
"""The one setting that a study may begin to state after it has been planned."""


@dataclass(frozen=True)
class Amendment:
    added: tuple[str, ...]
    dropped: tuple[str, ...]


def without_paths(config: Study) -> dict[str, Any]:
    """The configuration as parties are sent it. Each site knows where its own data is."""
    fields = config.model_dump(mode="json")
    return {**fields, "sites": [{**site, "data": WITHHELD} for site in fields["sites"]]}


def roster_change(old: Study, new: Study) -> Amendment | None:
    added = tuple(name for name in new.site_names if name not in old.site_names)
    dropped = tuple(name for name in old.site_names if name not in new.site_names)
    return Amendment(added, dropped) if added or dropped else None


def with_batch_size(config: AnyStudy, size: int) -> AnyStudy:
    training = config.training.model_copy(update={"batch_size": size})
    return config.model_copy(update={"training": training})


def changed_settings(old: Study, new: Study) -> list[str]:
    """Describe each changed setting, except a smaller batch and added or dropped sites."""
    before: dict[str, Any] = old.agreed()
    after: dict[str, Any] = new.agreed()
    if new.training.batch_size < old.training.batch_size:
        # The remedy for a lack of memory. Under DP the batch only limits the images held at once.
        before["training"]["batch_size"] = new.training.batch_size
    amended = roster_change(old, new) is not None
    staying = set(old.site_names) & set(new.site_names)
    for fields in (before, after):
        fields["sites"] = {s["name"]: s for s in fields["sites"] if s["name"] in staying}
        if (planning := fields["planning"])["plan"]:
            planning["stated"] = [key for key in planning["stated"] if key != BATCH]
        for key in _GROUPING if amended else ():
            del fields[key]
    changes = list(_differences(before, after, ()))
    if not amended and old.site_names != new.site_names:
        changes.append("the order of `sites` differs")
    return changes


def _differences(before: Any, after: Any, path: tuple[str, ...]) -> Iterator[str]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for key in {**before, **after}:
            yield from _differences(before.get(key), after.get(key), (*path, key))
    elif before != after:
        yield f"`{'.'.join(path)}` was {json.dumps(before)} and is now {json.dumps(after)}"


def check_resumable(old: Study, new: Study) -> Amendment | None:
    """Raise `ConfigError` unless `new` is `old`, or an amendment that keeps cohorts together."""
    if changes := changed_settings(old, new):
        raise ConfigError(
            f"the configuration has changed since the run began: {'; '.join(changes)}. "
            "Undo that, or start a new run in another folder."
        )
    for cohort in old.cohort_members:
        parts = [now for now in new.cohort_members if set(now) & set(cohort)]
        if len(parts) > 1:
            raise ConfigError(
                f"cohorts: the amendment would split up {', '.join(cohort)}, and sums over "
                "changing groups can be solved for single sites. List `cohorts:` by name, so that "
                "each old cohort stays together."
            )
    return roster_change(old, new)


def check_extension(old: Study, new: Study) -> None:
    """Raise `ConfigError` unless the two differ only in `rounds` and in values of `epsilon`."""

    def without_length(config: Study) -> dict[str, Any]:
        fields: dict[str, Any] = {**config.agreed(), "rounds": None}
        for part in (fields, *fields["sites"]):
            part["dp"] = part["dp"] and part["dp"] | {"epsilon": None}
        return fields

    if old.shares_noise:
        # Each site would work out the further noise from its own ledger, and they might differ.
        raise ConfigError(
            "dp.noise: a run with shared noise cannot be given more rounds. Start a new run with "
            "this one's model as `model.weights`."
        )
    before, after = without_length(old), without_length(new)
    if keys := [key for key in {**before, **after} if before.get(key) != after.get(key)]:
        raise ConfigError(
            f"a finished run can be given more `rounds` and `epsilon`, but `{keys[0]}` has changed "
            "too. Undo that, or start a new run with this one's model as `model.weights`."
        )
