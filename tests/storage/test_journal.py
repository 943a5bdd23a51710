import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.crypto.identity import Identity
from secure_fl.files.records import StorageError
from secure_fl.storage.chain import HEAD, JOURNAL, Journal
from secure_fl.storage.journal import journal_key, read_journal

IDENTITY = Identity.generate()


def write(folder, sizes=(1, 2, 3, 4), identity=IDENTITY):
    journal = Journal(folder, identity)
    for size in sizes:
        journal.record("sent", type="upload", size=size, note="é", accepted={0: True})
    journal.sync()
    return journal


def sizes(folder):
    return [entry.fields["size"] for entry in read_journal(folder, IDENTITY.public)]


def test_a_reopened_journal_goes_on_with_its_chain_and_its_totals(tmp_path):
    write(tmp_path, [1, 2])
    assert write(tmp_path, [3]).traffic["sent"] == 6
    assert sizes(tmp_path) == [1, 2, 3]
    assert journal_key(tmp_path) == IDENTITY.public


@pytest.mark.parametrize(
    "order", [(0, 1, 2), (1, 2, 3), (0, 2, 3), (0, 2, 1, 3), (0, 1, 1, 2, 3), ()]
)
def test_cut_reordered_or_repeated_lines_are_detected(tmp_path, order):
    write(tmp_path)
    lines = (tmp_path / JOURNAL).read_bytes().splitlines(keepends=True)
    (tmp_path / JOURNAL).write_bytes(b"".join(lines[index] for index in order))
    with pytest.raises(StorageError, match="damaged"):
        sizes(tmp_path)
    with pytest.raises(StorageError):
        Journal(tmp_path, IDENTITY)


@given(st.sampled_from([JOURNAL, HEAD]), st.floats(0, 1), st.binary(max_size=2), st.integers(0, 2))
def test_any_edit_is_detected(tmp_path_factory, name, place, inserted, removed):
    folder = tmp_path_factory.mktemp("journal")
    write(folder)
    before = (folder / name).read_bytes()
    at = int(place * (len(before) - 1))
    after = before[:at] + inserted + before[at + removed :]
    (folder / name).write_bytes(after)
    if not after.startswith(before):
        with pytest.raises(StorageError):
            sizes(folder)
        with pytest.raises(StorageError):
            Journal(folder, IDENTITY)


def test_a_respelt_line_is_detected(tmp_path):
    write(tmp_path, [1])
    (tmp_path / JOURNAL).write_text(json.dumps(json.loads((tmp_path / JOURNAL).read_text())) + "\n")
    with pytest.raises(StorageError, match=r"line 1.*signature"):
        sizes(tmp_path)


@pytest.mark.parametrize("name", [JOURNAL, HEAD])
def test_neither_file_can_be_removed(tmp_path, name):
    write(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(StorageError, match="cannot be read"):
        sizes(tmp_path)
    with pytest.raises(StorageError):
        Journal(tmp_path, IDENTITY)


def test_a_journal_rewritten_under_another_key_is_detected(tmp_path):
    write(tmp_path, identity=Identity.generate())
    with pytest.raises(StorageError, match="another party's key"):
        sizes(tmp_path)


def test_another_journal_of_the_same_site_does_not_fit_the_head(tmp_path):
    (tmp_path / "other").mkdir()
    write(tmp_path)
    write(tmp_path / "other", [5, 6, 7, 8])
    (tmp_path / "other" / JOURNAL).replace(tmp_path / JOURNAL)
    with pytest.raises(StorageError, match="not the one that its head names"):
        sizes(tmp_path)


def test_a_crash_while_writing_is_not_tampering(tmp_path):
    write(tmp_path, [1])
    head = (tmp_path / HEAD).read_bytes()
    write(tmp_path, [2, 3])
    (tmp_path / HEAD).write_bytes(head)
    (tmp_path / JOURNAL).write_bytes((tmp_path / JOURNAL).read_bytes()[:-20])
    assert sizes(tmp_path) == [1, 2]
    write(tmp_path, [4])
    assert [entry.event for entry in read_journal(tmp_path)] == [
        "sent",
        "sent",
        "torn_line",
        "sent",
    ]


def test_a_newer_format_is_refused_as_such(tmp_path):
    write(tmp_path)
    (tmp_path / HEAD).write_text('{"version":99}')
    with pytest.raises(StorageError, match=r"format 99.*Upgrade"):
        sizes(tmp_path)
