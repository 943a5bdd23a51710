import re
import time

import pytest

import secure_fl
from secure_fl.cli.main import main
from secure_fl.errors import InputError
from secure_fl.jobs.finish import finish
from secure_fl.training.learner import Learner
from tests.network.kit import Deployment, until
from tests.studies import tiny_study


def test_status_follows_a_run_at_the_coordinator_and_at_a_site(
    stack, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    dp = {"epsilon": 8, "each_image_is_a_patient": True, "steps": 2}
    deployment = Deployment(stack, tiny_study(dp=dp), tmp_path, finish)
    out, home = deployment.out, deployment.home("site-a")
    assert "has not begun" in str(secure_fl.status(home))
    deployment.start("site-a", "site-b")
    until((out / "status.json").exists)
    until(lambda: secure_fl.status(out).awaited == ("site-c",))
    assert secure_fl.status(out).connected == ("site-a", "site-b")
    deployment.time.now += 20
    awaited = (
        r"site-c  not heard for (\d+ min )?\d\d s; awaited for (\d+ min )?\d\d s: loading its data"
    )
    until(lambda: re.search(awaited, str(secure_fl.status(out))))
    until(lambda: "waiting for the coordinator" in str(secure_fl.status(home)))
    with monkeypatch.context() as later:
        later.setattr("secure_fl.network.live._STALE_SECONDS", -time.time())
        assert "is not running" in str(secure_fl.status(out))

    deployment.start("site-c").result()
    capsys.readouterr()
    assert main(["status", str(out)]) == main(["status", str(home)]) == 0
    shown = capsys.readouterr().out
    for text in ("2 of 2 rounds", "has finished", "epsilon   ", "Its model is in", " of 8, "):
        assert text in shown
    at_site = secure_fl.status(deployment.run_folder("site-a"))
    assert at_site == secure_fl.status(home)
    assert (at_site.completed, at_site.running) == (2, False)


def test_status_at_both_ends_and_the_log_name_the_round_being_trained(stack, tmp_path, monkeypatch):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    deployment, train = Deployment(stack, tiny_study(1), tmp_path), Learner.train

    def watched(learner, round_, *arguments, **options):
        for folder in (deployment.out, deployment.home("site-a")):
            until(lambda at=folder: f": training round {round_}" in str(secure_fl.status(at)))
        return train(learner, round_, *arguments, **options)

    monkeypatch.setattr(Learner, "train", watched)
    assert deployment.start().result().rounds_completed == 2
    assert re.findall(r"is training round (\d)", deployment.notices("site-a")) == ["1", "2"]


def test_folder_without_a_run_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="holds no run"):
        secure_fl.status(tmp_path)
