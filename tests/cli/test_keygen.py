import stat

import pytest
import yaml

from secure_fl.cli.main import main
from secure_fl.storage.home import load_identity


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("SECURE_FL_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home" / ".secure-fl"


def test_key_is_private_and_outside_the_folder_that_ray_uploads(home, tmp_path, capsys):
    assert main(["keygen", "north"]) == 0
    entry = yaml.safe_load(capsys.readouterr().out)
    assert entry == {"north": str(load_identity(home / "north").public)}
    assert stat.S_IMODE((home / "north" / "identity.key").stat().st_mode) == 0o600
    assert not list((tmp_path / "work").iterdir())


def test_second_keygen_keeps_the_key_and_the_edited_policy(home, capsys):
    main(["keygen", "north"])
    first = capsys.readouterr().out
    (home / "north" / "policy.yaml").write_text("edited")
    assert main(["keygen", "north"]) == 0
    second = capsys.readouterr()
    assert second.out == first
    assert "Kept" in second.err
    assert (home / "north" / "policy.yaml").read_text() == "edited"


def test_site_is_named_after_the_machine_by_default(home, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "ward-7.hospital.example")
    assert main(["keygen"]) == 0
    assert (home / "ward-7" / "identity.key").exists()


@pytest.mark.parametrize("name", ["../elsewhere", "", "two words"])
def test_name_that_no_study_could_use_is_refused(home, name):
    assert main(["keygen", name]) == 2
    assert not home.parent.exists()
