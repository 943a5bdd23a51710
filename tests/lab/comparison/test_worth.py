"""What the product is for: sites with too little data do better together."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from secure_fl.data.samples import Split
from secure_fl.data.site import load_site
from secure_fl.lab.comparison.product import run_encrypted
from secure_fl.lab.comparison.trial import Trial
from tests.studies import tiny_study


def mean_dice(merge, folder):
    config = tiny_study(
        6, patients=40, merge=merge, rounds=8, training={"steps": 6, "learning_rate": 0.02}
    )
    data = {site.name: load_site(config, site) for site in config.sites}
    scarce = {n: replace(d, train=Split([d.train.samples[0]], ((0,),))) for n, d in data.items()}
    trial = Trial(config, scarce, "test", "cpu", folder / merge, ExitStack())
    run_encrypted(trial)
    return np.mean([score.dice for score in trial.scores.values()])


def test_federating_beats_training_alone_on_one_image_a_site(tmp_path):
    together, alone = mean_dice("fca_smooth", tmp_path), mean_dice("none", tmp_path)
    assert together > alone + 0.02
