import json

import pytest

from secure_fl.files.records import StorageError, Versioned, parse_record
from secure_fl.files.versions import Format
from secure_fl.privacy.accounting import Release
from secure_fl.privacy.ledger import Entry, LedgerRecord


def rename(fields):
    return {"version": 1, "metres": fields["centimetres"] / 100}


class Length(Versioned):
    FORMAT = Format(3, {1: rename})

    version: int = FORMAT.version
    metres: float
    note: str = ""


class Other(Versioned):
    pass


def parse(kind, **fields):
    return parse_record(json.dumps(fields), kind, "file")


def test_an_older_file_is_migrated_step_by_step():
    assert parse(Length, version=1, centimetres=150) == Length(metres=1.5)
    assert parse(Length, version=2, metres=1.5) == Length(metres=1.5)
    with pytest.raises(StorageError, match="damaged: it does not hold format 1"):
        parse(Length, version=1, metres=1.5)


def test_each_format_has_its_own_version():
    assert parse(Length, version=3, metres=1).version == 3
    for kind, version in ((Other, 2), (Length, 4)):
        with pytest.raises(StorageError, match=f"format {version}, which is newer.*Upgrade"):
            parse(kind, version=version)


def test_a_ledgers_hash_outlasts_a_new_version_and_a_new_field():
    class LaterEntry(Entry):
        note: str = ""

    class LaterRecord(LedgerRecord):
        FORMAT = Format(2)
        version: int = 2
        entries: tuple[LaterEntry, ...] = ()

    release = Release(kind="gradients", noise_multiplier=1, sample_rate=0.5, count=4)
    entry = Entry(run="r", round=1, time="t", delta=1e-5, release=release)
    record = LedgerRecord(site="a", id="0", entries=(entry,))
    assert parse_record(record.model_dump_json(), LaterRecord, "file").mark() == record.mark()
