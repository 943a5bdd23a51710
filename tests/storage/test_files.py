import errno
import json
import os
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.files.atomic import write_atomically
from secure_fl.files.records import StorageError
from secure_fl.storage.checkpoints import (
    Checkpoint,
    Checkpoints,
    read_checkpoint,
    write_checkpoint,
)
from secure_fl.storage.metrics import METRICS, MetricsLog, RoundMetrics, read_metrics
from secure_fl.storage.summary import SiteSummary, Summary, read_summary, write_summary

ARRAYS = {
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "counter": np.array(7, np.int64),
    "mask": np.array([True, False]),
    "empty": np.zeros(0, np.float32),
}


def test_a_full_disk_leaves_the_old_content_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_failed_checkpoint_says_why_and_leaves_only_the_old_one(tmp_path):
    path, limits = tmp_path / "c", resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / ".c.writing").mkdir()
    (tmp_path / ".c.writing" / ".tmp").write_bytes(b"left by a kill")
    write_checkpoint(path, Checkpoint(1, ARRAYS, {}))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large") as caught:
            write_checkpoint(path, Checkpoint(2, {"weights": np.zeros(10_000)}, {}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert (list(tmp_path.iterdir()), read_checkpoint(path).round) == ([path], 1)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("large", [0, 10**6], ids=["mapped", "read"])
def test_shapes_and_types_survive_a_checkpoint(tmp_path, monkeypatch, large):
    monkeypatch.setattr("secure_fl.files.arrays.LARGE_BYTES", large)
    write_checkpoint(tmp_path / "c", Checkpoint(3, ARRAYS, {"steps": [1, 2]}))
    checkpoint = read_checkpoint(tmp_path / "c")
    assert (checkpoint.round, checkpoint.values) == (3, {"steps": [1, 2]})
    read_checkpoint(tmp_path / "c").arrays["mask"][:] = False
    assert read_checkpoint(tmp_path / "c").arrays["mask"].any()
    write_checkpoint(tmp_path / "c", Checkpoint(4, {}, {}))
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(checkpoint.arrays[name], array, strict=True)


@given(st.floats(0, 1), st.booleans())
def test_a_damaged_checkpoint_is_refused(tmp_path_factory, place, cut):
    path = tmp_path_factory.mktemp("checkpoint") / "c"
    write_checkpoint(path, Checkpoint(3, ARRAYS, {}))
    data = bytearray(path.read_bytes())
    at = int(place * (len(data) - 1))
    data[at] ^= 1
    path.write_bytes(data[:at] if cut else data)
    with pytest.raises(StorageError):
        read_checkpoint(path)


def test_only_the_newest_checkpoint_is_kept(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for round_ in (0, 1, 4, 4):
        checkpoints.write(Checkpoint(round_, ARRAYS, {}))
    assert checkpoints.rounds() == [4]


def test_rewinding_metrics_drops_later_rounds_and_a_torn_line(tmp_path):
    log = MetricsLog(tmp_path)
    for round_ in (1, 2):
        log.append(RoundMetrics(round=round_))
    with (tmp_path / METRICS).open("a") as file:
        file.write('{"version":1,"rou')
    log.drop_after(1)
    log.append(RoundMetrics(round=2, loss=0.5))
    assert [(each.round, each.loss) for each in read_metrics(tmp_path)] == [(1, None), (2, 0.5)]


def test_the_summary_lists_metrics_beside_the_other_keys(tmp_path):
    site = SiteSummary(status="finished", bytes_sent=5, metrics={"dice": 0.9, "auc": None})
    summary = Summary(rounds_completed=1, rounds=1, seconds=1, sites={"a": site})
    write_summary(tmp_path, summary)
    stored = json.loads((tmp_path / "summary.json").read_text())["sites"]["a"]
    assert (stored["dice"], stored["bytes_sent"], stored["epsilon"]) == (0.9, 5, None)
    assert read_summary(tmp_path) == summary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "Upgrade"),
        ("[]", "no version"),
        ("{", "not JSON"),
        ('{"version": 1}', "required"),
    ],
)
def test_a_record_that_cannot_be_read_says_why(tmp_path, text, message):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(StorageError, match=f"summary.json.*{message}"):
        read_summary(tmp_path)
