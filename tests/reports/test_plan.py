import html
import re

import pytest
import yaml

from secure_fl.audit.disclosure import KINDS
from secure_fl.protocol.wire import Kind
from secure_fl.storage.policy import load_policy
from tests.audit.kit import DP, Page, audit, command, plan, private_study
from tests.federation.harness import entries
from tests.studies import tiny_study


def test_plan_foretells_the_runs_messages_traffic_and_epsilon(private):
    planned, sites = plan(private_study(), private), audit(private)["sites"]
    kinds, traffic = {kind["type"] for kind in planned["messages"]}, planned["traffic"]
    assert {kind for site in sites.values() for kind in site["sent"]} | {"metrics"} == kinds
    for budget in planned["budgets"]:
        for name in budget["sites"]:
            assert sites[name]["spending"]["epsilon"] == budget["planned_epsilon"]
            assert sites[name]["sent"]["upload"]["bytes"] == 3 * traffic["upload_bytes"][name]
    received = entries(private / "sites" / "site-b", "received")
    assert sum(m["size"] for m in received if m["type"] == "sum") == 3 * traffic["download_bytes"]
    keys = sites["site-a"]["sent"]["keys"]["bytes"]
    assert keys == pytest.approx(traffic["key_bytes"], rel=0.2)


def test_every_message_that_a_site_can_send_is_described():
    assert {kind.name.lower() for kind in Kind} - KINDS.keys() == {"sum", "vote_sum"}


def test_lines_to_pin_are_what_a_policy_needs(private):
    plan(private_study(), private)
    (lines,) = re.findall("<pre>(.*?)</pre>", (private / "plan.html").read_text("utf-8"), re.S)
    policy = load_policy(private / "sites" / "site-a").model_dump(mode="json")
    pinned = yaml.safe_load(html.unescape(lines))
    assert pinned == {key: policy[key] for key in ("configurations", "cohorts")}


def test_plan_reads_no_data_and_holds_no_data_path(tmp_path, capsys):
    config = tiny_study(at={i: {"data": f"/no/such/ward-{i}"} for i in range(3)})
    assert plan(config, tmp_path)["configuration"] in capsys.readouterr().out
    for name in ("plan.html", "plan.json"):
        assert "ward-" not in (tmp_path / name).read_text("utf-8")
    assert "Synthetic data" not in (tmp_path / "plan.html").read_text("utf-8")


def test_collusion_is_worked_out_for_these_very_cohorts(tmp_path):
    names = [f"site-{letter}" for letter in "abcdefghij"]
    cohorts = [names[:1], names[1:3], names[3:6], names[6:]]
    planned = plan(tiny_study(10, cohorts=cohorts, allow_peer_visibility=True), tmp_path)
    assert [each["colluders"] for each in planned["exposures"]] == [1, 1, 2, 3]
    assert "site-a, site-b and site-c:" in planned["warnings"][0]["text"]
    text = Page((tmp_path / "plan.html").read_text("utf-8")).text
    assert all(each["text"] in text for each in planned["exposures"])


@pytest.mark.parametrize(
    ("settings", "codes"),
    [
        ({"dp": DP}, ["cohort_cost"]),
        (
            {"dp": DP, "at": {1: {"dp": DP | {"clip_norm": 1e-9}}}},
            ["uneven_settings", "cohort_cost"],
        ),
        ({"screening": "none"}, ["no_dp", "no_screening", "cohort_cost"]),
        ({"merge": "none"}, ["no_dp"]),
        ({"sites": 1}, ["no_dp"]),
        ({"merge": "none", "at": {0: {"fault": "nan"}}}, ["no_dp", "simulation_only"]),
        ({"merge": "none", "model": {"backbone": "no.such:net"}}, ["no_dp", "model_code", "model"]),
    ],
)
def test_plan_warns_of_what_an_approver_should_weigh(tmp_path, settings, codes):
    planned = plan(tiny_study(allow_peer_visibility=True, **settings), tmp_path)
    assert [warning["code"] for warning in planned["warnings"]] == codes


def test_only_messages_that_this_study_sends_are_listed(tmp_path):
    def kinds(merge):
        return {kind["type"] for kind in plan(tiny_study(merge=merge), tmp_path)["messages"]}

    assert kinds("fca_binary") - kinds("average") == {"vote", "mask"}
    assert kinds("average") - kinds("none") == {"upload", "decision"}


def test_bad_input_exits_2(tmp_path):
    study = tmp_path / "study.yaml"
    assert command("plan", study, "--out", tmp_path) == 2
    study.write_text(tiny_study().model_dump_json())
    assert command("plan", study, "--out", tmp_path, "--set", "cohort_size=1") == 2
    assert command("plan", study, "--out", study) == 2
    assert not (tmp_path / "plan.html").exists()
