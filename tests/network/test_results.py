"""Results through `coordinate` and `join`."""

import json

import numpy as np
import pytest

from secure_fl.jobs.finish import finish
from secure_fl.results.report import read_results
from tests.network.kit import Deployment, Killed
from tests.studies import tiny_study


def test_results_arrive_though_a_site_is_killed_between_their_sums(stack, tmp_path):
    results = {"subgroups": ["kind"], "values": {"kind": ["only"]}, "release_model": True}
    config = tiny_study(patients=28, rounds=1, results=results, global_model=True)
    deployment, steps = Deployment(stack, config, tmp_path, finish), []

    def on_step(party, request, moment):
        if (party, request["step"], moment) == ("site-b", "pool", "after"):
            steps.append(request)
            if len(steps) == 3:
                raise Killed

    deployment.on_step = on_step
    deployment.start().result()
    files = (deployment.run_folder(site) / "evaluation.json" for site in config.site_names)
    scores = [row["dice"] for path in files for row in json.loads(path.read_text())["patients"]]
    cell = read_results(deployment.out).subgroups["kind"]["only"]
    assert (cell.patients, cell.dice) == (12, pytest.approx(np.mean(scores)))
    assert deployment.starts["site-b"] == 2
    assert (deployment.out / "aggregator" / "global.safetensors").exists()
