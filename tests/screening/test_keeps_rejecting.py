from secure_fl.federation.events import KeepsRejecting
from tests.federation.harness import Rig, entries
from tests.studies import tiny_study


def test_a_site_that_keeps_rejecting_is_told_once_and_journals_it(tmp_path):
    faults = {index: {"fault": "sign_flip"} for index in (1, 2)}
    training = {"learning_rate": 0.02}
    Rig(tmp_path).simulate(tiny_study(rounds=5, at=faults, training=training, second_opinion=False))
    site = tmp_path / "sites" / "site-a"
    assert [line["round"] for line in entries(site, KeepsRejecting.event)] == [3]
    assert (site / "site.log").read_text().count("rejected every sum for 3 rounds") == 1
