"""What the plan and the audit say leaves a site, held against what can leave."""

import dataclasses
from typing import get_args

import pytest
from pydantic import BaseModel

from secure_fl.audit import fields, incidents
from secure_fl.audit.disclosure import KINDS
from secure_fl.federation import programme
from secure_fl.federation.messages import Metrics, Scores, SiteReply
from secure_fl.network.bodies import Caller
from secure_fl.protocol.position import Position, Readiness
from secure_fl.protocol.wire import Kind
from secure_fl.results.sums import Figures
from tests.audit.kit import plan, verified
from tests.federation.harness import Rig
from tests.studies import tiny_study

TABLES = {
    Position: (fields.POSITION, "position"),
    SiteReply: (fields.REPLY, "reply"),
    Caller: (fields.CALLER, "reply"),
    Metrics: (fields.METRICS, "metrics"),
    Scores: (fields.SCORES, "metrics"),
    Figures: (fields.FIGURES, "results"),
}


def records_in(annotation):
    if dataclasses.is_dataclass(annotation) or BaseModel in getattr(annotation, "__mro__", ()):
        return [annotation]
    return [record for each in get_args(annotation) for record in records_in(each)]


def names_in(record):
    """Its fields, and those of the records inside it that have no table of their own."""
    if dataclasses.is_dataclass(record):
        types = {field.name: field.type for field in dataclasses.fields(record)}
    else:
        types = {name: field.annotation for name, field in record.model_fields.items()}
    for name, annotation in types.items():
        inner = [each for each in records_in(annotation) if each not in TABLES]
        yield from [f"{name}.{field}" for each in inner for field in names_in(each)] or [name]


@pytest.mark.parametrize("record", TABLES)
def test_exactly_the_fields_that_can_leave_are_disclosed(record):
    table, kind = TABLES[record]
    assert sorted(" ".join(table).split()) == sorted(names_in(record))
    assert all(words in KINDS[kind].content for words in table.values())


def test_exactly_the_messages_and_sums_that_a_site_can_send_are_disclosed():
    messages = {kind.word for kind in Kind} - {"sum"}
    other_sums = {kind.name for kind in (*programme.KINDS[1:], programme.STEP)}
    assert KINDS.keys() == messages | other_sums | {"pooling", "reply", "metrics"}


def test_every_reason_for_holding_back_has_its_words():
    assert set(get_args(Readiness)) - incidents._HELD_BACK.keys() == {"ready"}


@pytest.mark.parametrize("merge", ["none", "fca_binary"])
def test_plan_lists_the_messages_that_the_run_then_sends(tmp_path, merge):
    config = tiny_study(merge=merge, fca={"warmup_rounds": 1})
    Rig(tmp_path).simulate(config)
    planned = {kind["type"] for kind in plan(config, tmp_path)["messages"]}
    for site in verified(tmp_path)["sites"].values():
        assert {*site["sent"], "metrics"} == planned
