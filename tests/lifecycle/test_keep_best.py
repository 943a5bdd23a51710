import pytest

import secure_fl
from secure_fl.data.site import load_site
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.storage.metrics import read_metrics
from secure_fl.tasks.table import task_of
from secure_fl.training.learner import Learner
from tests.federation.harness import DriverKilled, Rig, once
from tests.studies import tiny_study


def test_the_best_round_is_exported_even_across_a_restart(tmp_path):
    class Forgetful(Learner):
        def _fit(self, round_):
            if round_ < 3:
                return super()._fit(round_)
            self.assign(0 * self.weights())
            return None

    training = {"steps": 10, "learning_rate": 0.03, "keep": "best"}
    config = tiny_study(1, patients=12, rounds=4, training=training)
    with pytest.raises(DriverKilled):
        Rig(tmp_path, once("kills_driver", "merge", 3), Forgetful).simulate(config)
    Rig(tmp_path, learners=Forgetful).simulate(config, resume=True)
    site, folder = config.sites[0], tmp_path / "sites/site-a"
    rounds = read_metrics(folder)
    best = max(rounds, key=lambda each: each.validation_score)
    assert best.validation_score > rounds[-1].validation_score + 0.1
    network = secure_fl.load_model(folder / "model", "cpu").network
    exported = evaluate(network, task_of(config, site), load_site(config, site, folder), "val")
    assert exported.score == pytest.approx(best.validation_score, abs=0.05)
    assert f"kept from round {best.round}," in (folder / "model/README.md").read_text()
