import html
import re

import pytest
import yaml

import secure_fl
from secure_fl.crypto.identity import Identity
from secure_fl.storage.policy_file import load_policy
from tests.audit.kit import DP, HOSTILE, Page, audit, command, plan, private_study, verified
from tests.federation.harness import Rig, amend_policy, entries, make_homes
from tests.studies import open_study, tiny_study

CLUSTER = (
    "whoever submits the job, and every holder of the cluster's token, can read every site's images"
)


@pytest.fixture(autouse=True)
def homes(tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "homes"))


def warnings(planned):
    return {warning["code"]: warning["text"] for warning in planned["warnings"]}


def first_page(folder):
    return Page((folder / "plan.html").read_text("utf-8").partition("</section>")[0]).text


def test_plan_foretells_the_runs_messages_traffic_and_epsilon(private):
    planned, sites = plan(private_study(), private), audit(private)["sites"]
    kinds, traffic = {kind["type"] for kind in planned["messages"]}, planned["traffic"]
    assert {kind for site in sites.values() for kind in site["sent"]} | {"metrics"} == kinds
    for budget in planned["budgets"]:
        for name in budget["sites"]:
            assert sites[name]["spending"]["epsilon"] == budget["planned_epsilon"]
            sent = sum(sites[name]["sent"][kind]["bytes"] for kind in ("upload", "step"))
            assert sent == 3 * traffic["upload_bytes"][name]
    received = entries(private / "sites" / "site-b", "received")
    assert sum(m["size"] for m in received if m["type"] == "sum") == 3 * traffic["download_bytes"]
    keys = sum(m["size"] for m in received if m["type"] in ("hello", "keys", "confirm"))
    assert keys == pytest.approx(traffic["key_bytes"], rel=0.2)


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
    assert "site-a, site-b and site-c:" in warnings(planned)["peer_visibility"]
    text = Page((tmp_path / "plan.html").read_text("utf-8")).text
    assert all(each["text"] in text for each in planned["exposures"])


@pytest.mark.parametrize(
    ("settings", "codes"),
    [
        ({"dp": DP}, ["cohort_cost", "cannot_learn"]),
        (
            {"dp": DP, "at": {1: {"dp": DP | {"clip_norm": 1e-3}}}},
            ["uneven_settings", "cohort_cost", "cannot_learn", "separate_steps"],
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
    usual = ("shared_cluster", "unpinned_policy", "weak_hiding")
    assert [code for code in warnings(planned) if code not in usual] == codes


def test_only_messages_that_this_study_sends_are_listed(tmp_path):
    def kinds(merge):
        return {kind["type"] for kind in plan(tiny_study(merge=merge), tmp_path)["messages"]}

    assert kinds("fca_binary") - kinds("average") == {"vote"}
    assert kinds("average") - kinds("none") == {"upload", "decision"}


def test_bad_input_exits_2(tmp_path):
    study = tmp_path / "study.yaml"
    assert command("plan", study, "--out", tmp_path) == 2
    study.write_text(tiny_study().model_dump_json())
    assert command("plan", study, "--out", tmp_path, "--set", "cohort_size=1") == 2
    assert command("plan", study, "--out", study) == 2
    assert not (tmp_path / "plan.html").exists()


def test_first_page_says_who_can_read_every_image_on_a_shared_cluster(tmp_path):
    planned = plan(tiny_study(), tmp_path)
    assert (planned["mode"], planned["warnings"][0]["code"]) == ("run", "shared_cluster")
    assert f"all sites join one Ray cluster: {CLUSTER}" in first_page(tmp_path)
    assert "pins no configuration" in first_page(tmp_path)
    assert "can be shaped" in "".join(warning["text"] for warning in planned["warnings"])


def test_study_with_every_key_is_planned_for_join_and_says_what_a_proxy_sees(tmp_path):
    keys = {index: {"key": str(Identity.generate().public)} for index in range(3)}
    planned = plan(tiny_study(at=keys), tmp_path)
    assert (planned["mode"], "unpinned_policy" in warnings(planned)) == ("join", False)
    assert "a proxy that inspects TLS" in first_page(tmp_path)
    assert f"instead, {CLUSTER}" in first_page(tmp_path)
    assert "one trust domain" not in " ".join(planned["limits"])
    del keys[2]
    assert plan(tiny_study(at=keys), tmp_path)["mode"] == "run"


def test_policies_on_this_machine_are_held_against_the_plan(tmp_path):
    config = tiny_study()
    policies = make_homes(config, configurations=[config.digest().hex()])
    assert not {"unpinned_policy", "not_pinned"} & warnings(plan(config, tmp_path)).keys()
    amend_policy(policies["site-b"], configurations=())
    amend_policy(policies["site-c"], configurations=("0" * 64,))
    found = warnings(plan(config, tmp_path))
    assert "site-b pins no configuration" in found["unpinned_policy"]
    assert "site-c does not list this hash" in found["not_pinned"]
    assert "no_cap" not in found
    amend_policy(policies["site-a"], epsilon_cap=8)
    found = warnings(plan(tiny_study(dp=DP), tmp_path))
    assert "site-b and site-c sets no `epsilon_cap`" in found["no_cap"]


def test_short_trial_is_said_to_spend_all_of_the_starter_cap(tmp_path):
    trial = tiny_study(rounds=3, dp=DP | {"epsilon": 8})
    (use,) = plan(trial, tmp_path)["caps"]
    assert (use["own_policy"], use["share"]) == (False, 1)
    assert "spends 100% of a site's default lifetime privacy budget" in first_page(tmp_path)
    assert "leaves nothing for later studies" in first_page(tmp_path)
    assert plan(trial.model_copy(update={"rehearsal": True}), tmp_path)["caps"] == []


def test_at_a_site_the_share_is_of_its_own_cap_and_ledger(real, tmp_path, monkeypatch):
    monkeypatch.setenv("SECURE_FL_HOME", str(real.at("site-a").parents[2]))
    spent = verified(real.at("site-a"))["sites"]["site-a"]["spending"]["ledger_epsilon"]
    (use,) = plan(tiny_study(dp=DP), tmp_path)["caps"]
    assert (use["own_policy"], use["cap"], use["before"]) == (True, 7, pytest.approx(spent))
    assert spent < use["after"] < spent + 1
    plan(tiny_study(dp=DP | {"epsilon": 5}), tmp_path)
    assert "(7), and be refused" in first_page(tmp_path)


def test_what_an_officer_needs_is_shown_hashed_and_carried_into_the_audit(tmp_path):
    about = {"title": HOSTILE, "purpose": "To outline lungs." * 30, "ethics_approval": "EK 24/117"}
    config = tiny_study(rounds=1, about=about)
    assert plan(config, tmp_path)["configuration"] != tiny_study(rounds=1).digest().hex()
    assert "Ethics approval EK 24/117" in first_page(tmp_path)
    source = (tmp_path / "plan.html").read_text("utf-8")
    assert source.rindex('"mark warning"') < source.index("<h2>Approval")
    assert "There is no differential privacy" in first_page(tmp_path)
    assert "investigator, coordinator, coordinator's location, retention" in first_page(tmp_path)
    Rig(tmp_path).simulate(config)
    result = audit(tmp_path)
    assert "plan" not in result.found("warning")
    for page in (result.page("plan.html"), result.page()):
        assert all(text in page.text for text in about.values())
        assert "script" not in page.tags


def test_price_of_absence_and_the_smallest_sum_are_stated(tmp_path):
    planned = plan(tiny_study(5, absence="continue"), tmp_path)
    assert "reveal part of what sets it apart" in warnings(planned)["absence"]
    assert "no round can finish" not in warnings(planned)["cohort_cost"]
    assert [each["colluders"] for each in planned["exposures"]] == [2]
    assert "allow_absence: true" in (tmp_path / "plan.html").read_text("utf-8")
    planned = plan(tiny_study(absence="continue", allow_peer_visibility=True), tmp_path)
    assert [each["colluders"] for each in planned["exposures"]] == [1]
    assert "peer_visibility" in warnings(planned)


@pytest.mark.parametrize("dp", [None, DP])
def test_a_study_that_configures_itself_shows_its_limits_and_no_model(tmp_path, dp):
    planned = plan(open_study(dp=dp, planning={"device": "gpu"}, training={"steps": 7}), tmp_path)
    page = Page((tmp_path / "plan.html").read_text("utf-8")).text
    assert "configures itself, for a GPU with 8 GB" in first_page(tmp_path)
    assert ("survey" in warnings(planned), planned["traffic"]) == (dp is None, None)
    assert ("training.steps" in page, "resnet18" in page) == (True, False)


def test_the_forecast_warns_of_a_study_that_cannot_learn(tmp_path):
    def planned(patients=None, sites=6, **dp):
        config = tiny_study(sites, patients=10, dp={"epsilon": 1} | dp)
        return secure_fl.plan(config, out=tmp_path, patients=patients)

    few, many = planned(epsilon=0.1), planned(5000)
    assert few.forecast.patients == 42
    assert "cannot_learn" in {warning.code for warning in few.warnings}
    assert "cannot_learn" not in {warning.code for warning in many.warnings}
    assert few.forecast.kept < 0.5 < many.forecast.kept == 0.85
    assert many.forecast.sentence in (tmp_path / "plan.html").read_text("utf-8")
    local, shared = (each.forecast.needed[-1][1] for each in (many, planned(noise="shared")))
    assert local / shared == pytest.approx(5**0.5, rel=0.1)
