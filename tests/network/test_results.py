"""Results through `coordinate` and `join`."""

import json

import numpy as np
import pytest

from secure_fl.errors import RunError
from secure_fl.jobs.finish import finish
from secure_fl.results.report import read_results
from tests.network.kit import Deployment, in_thread, until
from tests.network.test_waits import after_step, let_pass, shows
from tests.studies import tiny_study


def test_results_wait_for_a_lost_site_only_so_long_and_arrive_once_it_is_back(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("secure_fl.network.live.REFRESH_SECONDS", 0.05)
    monkeypatch.setattr("secure_fl.network.limits.POLL_SECONDS", 0.2)
    results = {"subgroups": ["kind"], "values": {"kind": ["only"]}, "release_model": True}
    config = tiny_study(patients=28, rounds=1, results=results, global_model=True)
    deployment, others = Deployment(stack, config, tmp_path, finish), ("site-a", "site-c")
    down = after_step(deployment, "site-b", "pool", number=3)
    deployment.relay.meddle = lambda seen: "down" if seen.site in down else None
    deployment.start()
    until(lambda: down)
    let_pass(deployment, 600, *others)
    shows(deployment.out, "The results need every site")
    let_pass(deployment, 3600, *others)
    with pytest.raises(RunError, match="every site has finished, but there are no results"):
        deployment.futures.pop("coordinator").result(60)
    for site in others:
        assert (deployment.futures[site].result(60) / "model").is_dir()
    assert (deployment.out / "aggregator" / "global.safetensors").exists()

    down.clear()
    deployment.futures["coordinator"] = in_thread(deployment._serve)
    deployment.start(*others).result()
    files = (deployment.run_folder(site) / "evaluation.json" for site in config.site_names)
    scores = [row["dice"] for path in files for row in json.loads(path.read_text())["patients"]]
    cell = read_results(deployment.out).subgroups["kind"]["only"]
    assert (cell.patients, cell.dice) == (12, pytest.approx(np.mean(scores)))
