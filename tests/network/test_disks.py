"""A disk that is full, or that cannot lock files, is named with its remedy."""

import errno
import os

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import InputError, RunError
from secure_fl.operations.local import set_up
from secure_fl.privacy.ledger import Ledger
from secure_fl.storage.lock import lock_folder
from tests.network.kit import Deployment
from tests.studies import tiny_study

NO_LOCKS = "cannot lock files .* Use a local disk"


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def coordinate(folder):
    set_up(tiny_study(), folder, "127.0.0.1")
    study, out = str(folder / "study.yaml"), str(folder / "out")
    options = "--resume", "--listen", "127.0.0.1:0", "--set", "engine=in_process"
    return ["coordinate", study, "--out", out, *options]


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_folder_and_ledger_are_never_used_without_their_lock(tmp_path, monkeypatch, number):
    monkeypatch.setattr("fcntl.flock", failing(number))
    with pytest.raises(InputError, match=NO_LOCKS), lock_folder(tmp_path):
        pass
    with pytest.raises(InputError, match=NO_LOCKS):
        Ledger(tmp_path / "ledger", "north")


def test_each_command_names_a_disk_without_locks(tmp_path, monkeypatch, capsys):
    command = coordinate(tmp_path / "deployed")
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    assert main(command) == 2
    assert "out: its file system cannot lock files" in capsys.readouterr().err
    site = {"site": "site-a", "coordinator": "http://127.0.0.1:1"}
    with pytest.raises(InputError, match=NO_LOCKS):
        secure_fl.join(command[1], **site)
    monkeypatch.setattr("secure_fl.operations.preflight._check_link", lambda *_: iter(()))
    assert "cannot lock files" in secure_fl.check_join(command[1], **site)[0].text


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize(
    ("where", "remedy"),
    [
        ("secure_fl.storage.lock.take_lock", "start again"),
        ("os.fsync", "start again"),
        ("secure_fl.coordinator.coordinate.Spool", "use --resume"),
    ],
)
def test_coordinator_that_starts_on_a_full_disk_says_so(
    tmp_path, monkeypatch, capsys, where, remedy, number
):
    command = coordinate(tmp_path / "deployed")
    monkeypatch.setattr(where, failing(number))
    assert main(command) == 1
    said = f"out: the disk is full, or over its quota. Free some space, and {remedy}."
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("where", ["aggregator.create_identity", "spool.SpooledParcel.write"])
def test_disk_that_fills_under_the_coordinator_says_so(stack, tmp_path, monkeypatch, where):
    deployment = Deployment(stack, tiny_study(rounds=1), tmp_path / "deployed")
    monkeypatch.setattr(f"secure_fl.coordinator.{where}", failing(errno.ENOSPC))
    with pytest.raises(RunError, match=r"coordinator: the disk is full.* use --resume\.$"):
        deployment.start().futures["coordinator"].result(120)
