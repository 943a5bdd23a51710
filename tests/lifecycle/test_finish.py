"""`secure-fl finish`, and what becomes of a study in which some sites have run it."""

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import InputError
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from secure_fl.storage.lock import lock_folder
from tests.federation.harness import (
    DriverKilled,
    LocalJob,
    Rig,
    entries,
    make_homes,
    once,
    run_folder,
)
from tests.studies import tiny_study


@pytest.fixture
def quick_jobs(monkeypatch):
    """Spares each site the start of a process."""
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: LocalJob())


def stopped(out, config, step, round_, party=None, real=False):
    rig = Rig(out, once("kills_driver", step, round_, party))
    with pytest.raises(DriverKilled):
        rig.run(config) if real else rig.simulate(config)
    return rig


def resumed(out, config):
    """Resumes a simulation, and fails if it goes round in circles."""

    def count(exchange):
        assert len(rig.exchanges) < 300, "the study makes no progress"

    rig = Rig(out, count)
    return rig, [site.rounds for site in rig.simulate(config, resume=True).sites.values()]


def test_a_real_site_exports_the_round_that_it_has_paid_for_and_only_once(tmp_path, quick_jobs):
    config = tiny_study(rounds=3, dp={"epsilon": 8, "steps": 1})
    make_homes(config)
    stopped(tmp_path / "out", config, "contribute", 2, real=True)
    folder, ledger = run_folder("site-a"), site_home("site-a") / "ledger"
    before = read_ledger(ledger).entries
    for _ in range(2):
        assert secure_fl.finish(folder) == {folder / "model": 2}
    assert read_ledger(ledger).entries == before
    assert entries(folder, "finished") == [{"round": 2}]
    assert secure_fl.load_model(folder / "model", "cpu").network
    assert secure_fl.audit_run(folder, leakage=False).passed


def test_a_simulations_sites_all_export_the_same_global_model(tmp_path, quick_jobs, capsys):
    config = tiny_study(rounds=3, global_model=True, screening="none")
    stopped(tmp_path, config, "position", 2)
    assert main(["finish", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("Model after round 1:") == 3
    first, *others = (path.read_bytes() for path in tmp_path.glob("sites/*/global/weights.*"))
    assert others == [first, first]
    rig, rounds = resumed(tmp_path, config)
    assert rounds == [1, 1, 1]
    assert not rig.masked_messages()
    assert "No site trains any further" in rig.notices


def test_nothing_is_exported_from_a_run_that_is_going_on_or_has_stored_no_round(tmp_path):
    with pytest.raises(InputError, match="holds no site's run"):
        secure_fl.finish(tmp_path)
    folder = stopped(tmp_path, tiny_study(), "position", 1).site("site-a")
    with lock_folder(folder), pytest.raises(InputError, match="still going on"):
        secure_fl.finish(folder)
    with pytest.raises(InputError, match="no round is stored"):
        secure_fl.finish(folder)
    assert not (folder / "model").exists()


def test_the_one_site_that_is_left_trains_on_to_the_end(tmp_path, quick_jobs):
    config = tiny_study(rounds=6, screening="none")
    rig = stopped(tmp_path, config, "position", 2)
    for site in ("site-a", "site-b"):
        secure_fl.finish(rig.site(site))
    assert resumed(tmp_path, config)[1] == [1, 1, 6]


def test_no_vote_is_held_once_a_site_has_finished(tmp_path, quick_jobs):
    config = tiny_study(merge="fca_binary", fca={"warmup_rounds": 1})
    secure_fl.finish(stopped(tmp_path, config, "decisions", 1).site("site-a"))
    assert resumed(tmp_path, config)[1] == [1, 2, 2]


def test_the_others_go_on_without_a_site_that_finished_a_round_ahead_of_them(tmp_path, quick_jobs):
    config = tiny_study(4, rounds=3, absence="continue", screening="none")
    secure_fl.finish(stopped(tmp_path, config, "contribute", 2, "site-a").site("site-a"))
    rig, rounds = resumed(tmp_path, config)
    assert rounds == [2, 3, 3, 3]
    assert rig.skipped[3] == ()
