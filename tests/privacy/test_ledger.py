import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from secure_fl.privacy.accounting import Release
from secure_fl.privacy.ledger import Ledger, LedgerError, read_ledger

STEPS = Release(kind="gradients", noise_multiplier=3.0, sample_rate=0.5, count=4)
MOMENTS = Release(kind="moments", noise_multiplier=9.0, sample_rate=1.0, count=1)


def charge(folder, *rounds, witness=None):
    ledger = Ledger(folder, "a", witness)
    for round_ in rounds:
        ledger.charge("run", round_, 1e-5, STEPS)
    ledger.close()
    return ledger.record


def test_charges_outlive_the_run(tmp_path):
    charge(tmp_path, 1, 2)
    assert charge(tmp_path, 2) == read_ledger(tmp_path)
    assert [entry.round for entry in read_ledger(tmp_path).entries] == [1, 2, 2]


def test_runs_that_share_a_ledger_lose_no_charge_and_pass_no_limit_together(tmp_path):
    def spend(run):
        ledger = Ledger(tmp_path, "a")
        room = lambda: len(ledger.latest().entries) < 10  # noqa: E731
        return sum(ledger.charge(run, round_, 1e-5, STEPS, room) for round_ in range(1, 7))

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(spend, "wxyz")) == len(read_ledger(tmp_path).entries) == 10


def test_a_closed_ledger_takes_no_charge(tmp_path):
    first = Ledger(tmp_path, "a")
    first.close()
    with pytest.raises(LedgerError, match="closed"):
        first.charge("run", 1, 1e-5, STEPS)
    assert len(charge(tmp_path, 1).entries) == 1


def test_a_process_that_dies_keeps_its_charge_and_frees_the_lock(tmp_path):
    script = (
        "import os, pathlib, sys\n"
        "from secure_fl.privacy.ledger import Ledger, Release\n"
        "ledger = Ledger(pathlib.Path(sys.argv[1]), 'a')\n"
        "ledger.charge('run', 1, 1e-5, Release.model_validate_json(sys.argv[2]))\n"
        "os._exit(7 + ('torch' in sys.modules))"
    )
    died = subprocess.run([sys.executable, "-c", script, tmp_path, STEPS.model_dump_json()])
    assert died.returncode == 7
    assert charge(tmp_path).releases() == [STEPS]


def test_a_lost_ledger_is_not_started_afresh(tmp_path):
    charge(tmp_path, 1)
    (tmp_path / "ledger.json").unlink()
    for _ in range(2):
        with pytest.raises(LedgerError, match="is lost"):
            Ledger(tmp_path, "a")


def test_a_lost_folder_is_exposed_by_its_witness_and_by_a_checkpoints_mark(tmp_path):
    folder, witness = tmp_path / "ledger", tmp_path / "keys" / "witness"
    mark = charge(folder, 1, witness=witness).mark()
    shutil.rmtree(folder)
    with pytest.raises(LedgerError, match="is lost"):
        Ledger(folder, "a", witness)
    with pytest.raises(LedgerError, match="lacks charges"):
        Ledger(folder, "a").require(mark)


def test_a_ledger_lost_during_a_run_stops_it(tmp_path):
    ledger = Ledger(tmp_path / "ledger", "a")
    shutil.rmtree(tmp_path / "ledger")
    with pytest.raises(LedgerError, match="lost during the run"):
        ledger.charge("run", 1, 1e-5, STEPS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda raw: raw["entries"].pop(), "older than"),
        (lambda raw: raw["entries"][0]["release"].update(noise_multiplier=30.0), "edited"),
        (lambda raw: raw["entries"][0]["release"].update(count=-4), "damaged"),
        (lambda raw: raw.update(version=2), "format 2"),
    ],
)
def test_a_changed_ledger_is_refused_and_left_as_it_is(tmp_path, edit, message):
    charge(tmp_path, 1, 2)
    path = tmp_path / "ledger.json"
    raw = json.loads(path.read_text())
    edit(raw)
    path.write_text(json.dumps(raw))
    with pytest.raises(LedgerError, match=message):
        Ledger(tmp_path, "a")
    assert json.loads(path.read_text()) == raw


def test_a_crash_between_ledger_and_mark_loses_nothing(tmp_path):
    charge(tmp_path, 1)
    older = (tmp_path / "ledger.mark").read_bytes()
    charge(tmp_path, 2)
    (tmp_path / "ledger.mark").write_bytes(older)
    assert len(charge(tmp_path).entries) == 2


def test_a_full_disk_refuses_the_charge_and_keeps_the_ledger(tmp_path, monkeypatch):
    before = charge(tmp_path, 1)
    ledger = Ledger(tmp_path, "a")

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LedgerError, match="No space left"):
        ledger.charge("run", 2, 1e-5, STEPS)
    assert read_ledger(tmp_path) == before


def test_another_sites_ledger_is_refused(tmp_path):
    charge(tmp_path, 1)
    with pytest.raises(LedgerError, match="belongs to a, not b"):
        Ledger(tmp_path, "b")


def test_a_folder_that_cannot_be_made_is_a_ledger_error(tmp_path):
    (tmp_path / "home").touch()
    with pytest.raises(LedgerError, match="cannot be written"):
        Ledger(tmp_path / "home" / "ledger", "a")
