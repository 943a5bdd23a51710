"""A site that has merged the last round needs no coordinator to get its model."""

import pytest

from secure_fl.federation.codes import Refusal
from tests.federation.harness import entries
from tests.network.kit import Deployment, Killed, _export_nothing, until
from tests.studies import tiny_study

EXPORTING = "is testing and exporting its model"


def has_model(deployment, site="site-a"):
    return any(deployment.home(site).glob("runs/*/model"))


def cut_off_after_the_last_merge(deployment, kill=False):
    """site-a never reaches the coordinator again, unless the returned list is emptied."""
    down = []

    def on_step(party, request, moment):
        if (party, request["step"], moment) == ("site-a", "merge", "after"):
            deployment.on_step = lambda *_: None
            down.append(party)
            if kill:
                raise Killed

    deployment.on_step = on_step
    deployment.relay.meddle = lambda seen: "down" if seen.site in down else None
    deployment.start()
    until(lambda: down)
    return down


def waiting(deployment):
    deployment.time.now += 5
    return "The model is in" in deployment.notices("site-a")


@pytest.mark.parametrize("kill", [False, True], ids=["running", "started again"])
def test_site_exports_without_a_coordinator_and_reports_once_it_is_back(stack, tmp_path, kill):
    deployment = Deployment(stack, tiny_study(rounds=1), tmp_path)
    down = cut_off_after_the_last_merge(deployment, kill)
    until(lambda: waiting(deployment))
    assert has_model(deployment)
    assert deployment.starts["site-a"] == 1 + kill
    down.clear()
    assert deployment.result().sites["site-a"].status == "finished"
    assert deployment.notices("site-a").count(EXPORTING) == 1
    assert set(deployment.trained.values()) == {1}


def test_job_that_dies_as_it_exports_is_replaced_without_a_coordinator(stack, tmp_path):
    deaths = ["died"]

    def finish(learner, folder):
        if "site-a" in folder.parts and deaths:
            raise Refusal(deaths.pop())
        return _export_nothing(learner, folder)

    deployment = Deployment(stack, tiny_study(rounds=1), tmp_path, finish)
    cut_off_after_the_last_merge(deployment, kill=True)
    until(lambda: waiting(deployment))
    assert (has_model(deployment), deaths) == (True, [])


def test_exporting_unasked_costs_no_site_the_last_rounds_global_model(stack, tmp_path):
    deployment = Deployment(stack, tiny_study(global_model=True), tmp_path).start()
    assert deployment.result().rounds_completed == 2
    for site in deployment.config.site_names:
        exported = entries(deployment.run_folder(site), "global_model")
        assert [each["round"] for each in exported] == [2]
        assert deployment.notices(site).count(EXPORTING) == 1
