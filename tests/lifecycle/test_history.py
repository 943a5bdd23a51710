"""A model carries its privacy history and its true rounds wherever it goes."""

import json
import shutil

import pytest
from markdown_it import MarkdownIt

import secure_fl
from secure_fl.cli.main import main
from secure_fl.config.exported import read_exported, start_warnings
from secure_fl.config.history import history_by_name
from secure_fl.config.model import ModelConfig
from secure_fl.errors import ConfigError, InputError
from secure_fl.jobs.site_job import _shape
from secure_fl.privacy.accounting import epsilon
from secure_fl.privacy.ledger import read_ledger
from secure_fl.storage.home import site_home
from secure_fl.storage.summary import read_summary
from tests.export.test_migration import as_format_1
from tests.federation.harness import (
    DriverKilled,
    LocalJob,
    Rig,
    amend_policy,
    make_homes,
    once,
    run_folder,
)
from tests.studies import TINY_UNET, site_name, tiny_study

DP = {"epsilon": 1, "steps": 1}
PLAIN = {"merge": "average", "screening": "none"}
WITHOUT = "It was trained without differential privacy at site-a, site-b, site-c."


def starting_from(model, sites=3, **settings):
    usual = {"rounds": 1, "dp": DP, "model": TINY_UNET | {"weights": str(model)}}
    return tiny_study(sites, **PLAIN | usual | settings)


def simulate(out, config, resume=False):
    Rig(out, learners=None).simulate(config, resume)
    return out / "sites/site-a/model"


def stop(out, config, step, round_, real=False):
    rig = Rig(out, once("kills_driver", step, round_), None)
    with pytest.raises(DriverKilled):
        rig.run(config) if real else rig.simulate(config)


def history(model):
    return read_exported(str(model)).history


def protection(model):
    studies = history(model).studies
    return [{each.sites: each.dp and each.dp.epsilon for each in s.protection} for s in studies]


def card(model):
    return (model / "README.md").read_text()


def warnings(folder):
    audit = secure_fl.audit_run(folder, leakage=False)
    assert audit.passed
    return {finding.code: finding.text for finding in audit.findings}


def edited(model, folder, change):
    copy = shutil.copytree(model, folder)
    fields = json.loads((copy / "model.json").read_text())
    change(fields["history"]["studies"][0])
    (copy / "model.json").write_text(json.dumps(fields))
    return copy


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("bare"), tiny_study(**PLAIN))


@pytest.fixture(scope="module")
def private(bare, tmp_path_factory):
    """A study under DP, on the patients on whom its starting model was trained without."""
    out = tmp_path_factory.mktemp("private")
    simulate(out, starting_from(bare, global_model=True))
    return out


def test_a_whole_run_gives_its_counts_and_no_warning(bare):
    (study,) = history(bare).studies
    assert (study.rounds.trained, study.rounds.merged, study.rounds.last) == (2, 2, 2)
    assert "last round 2 of 2 planned; this site trained in 2 and merged a sum in 2" in card(bare)
    assert "Warning" not in card(bare)
    assert {site.warnings for site in read_summary(bare.parents[2]).sites.values()} == {()}


@pytest.mark.parametrize("name", ["model", "global"])
def test_every_export_says_what_its_epsilon_does_not_cover(private, bare, name):
    model, everyone = private / "sites/site-b" / name, ("site-a", "site-b", "site-c")
    assert protection(model) == [{everyone: None}, {everyone: 1}]
    assert WITHOUT in card(model)
    bundle = json.loads((model / "configs/inference.json").read_text())
    assert json.loads(bundle["description"])["history"] == history(model).model_dump(mode="json")
    assert str(bare.parent) not in (model / "model.json").read_text() + card(model)


def test_the_global_model_is_the_same_at_every_site(private):
    first, *others = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
        for folder in private.glob("sites/*/global")
    )
    assert others == [first, first]


def test_the_audit_warns_from_the_journals_alone(private, tmp_path):
    assert WITHOUT in warnings(private / "sites/site-a")["starting_model"]
    audit = secure_fl.audit_run(private, leakage=False)
    assert "model that the study starts from" in " ".join(audit.who_could_learn.values())
    hub = shutil.copytree(private / "aggregator", tmp_path / "aggregator")
    assert "history is unknown" in warnings(hub)["starting_model"]


def test_plan_check_and_approve_say_it_before_anything_is_spent(bare, tmp_path, capsys):
    keys = {i: {"key": secure_fl.keygen(site_name(i)).split()[1]} for i in range(3)}
    (study := tmp_path / "study.yaml").write_text(starting_from(bare, at=keys).model_dump_json())
    for command, *options in (
        ["plan", "--out", str(tmp_path / "plan")],
        ["check", "--data-only", "--site", "site-a"],
        ["approve", "--site", "site-a", "--yes", "--loosen"],
    ):
        assert main([command, str(study), *options]) == 0
        assert WITHOUT in capsys.readouterr().out
    plan = json.loads((tmp_path / "plan/plan.json").read_text())
    assert "starting_model" in [warning["code"] for warning in plan["warnings"]]
    assert "model that the study starts from" in " ".join(plan["who_could_learn"].values())


def test_a_chain_and_its_extension_forget_nothing_and_count_each_study_once(private, tmp_path):
    start = private / "sites/site-a/global"
    simulate(tmp_path, starting_from(start, 1))
    model = simulate(tmp_path, starting_from(start, 1, rounds=2, dp=DP | {"epsilon": 2}), True)
    assert protection(model) == [*protection(start), {("site-a",): 2}]
    assert history(model).studies[-1].rounds.trained == 2
    assert WITHOUT in card(model)


def test_an_earlier_study_under_dp_adds_its_epsilon(tmp_path):
    model = simulate(tmp_path, tiny_study(1, rounds=1, dp=DP | {"epsilon": 3}))
    assert "**The study's epsilon" not in card(model)
    assert "starting_model" not in warnings(tmp_path)
    assert "add up to 3 to this study's epsilon" in start_warnings(starting_from(model))[0]
    assert not start_warnings(starting_from(model, dp=None))


def test_a_peer_without_dp_stays_in_the_history_after_it_is_dropped(tmp_path):
    settings = {"at": {i: {"dp": DP} for i in range(3)}, "global_model": True, **PLAIN}
    stop(tmp_path, tiny_study(4, **settings), "position", 2)
    model = simulate(tmp_path, tiny_study(3, **settings), resume=True)
    assert protection(model) == [{("site-a", "site-b", "site-c"): 1, ("site-d",): None}]
    assert "without differential privacy in this study (site-d)" in card(model)
    assert "at site-d" in start_warnings(starting_from(model))[0]
    shared = model.with_name("global")
    assert "may have trained without" in card(shared)
    assert "Nothing limits" in start_warnings(starting_from(shared))[0]


def test_a_model_of_an_earlier_release_stays_unknown_down_the_chain(bare, tmp_path):
    as_format_1(old := shutil.copytree(bare, tmp_path / "old"), "0.2.0")
    fields = json.loads((old / "model.json").read_text())
    assert "history" not in fields
    model = simulate(tmp_path / "run", starting_from(old, 1))
    assert "history is unknown" in card(model)
    assert "history is unknown" in warnings(tmp_path / "run")["starting_model"]
    assert "history is unknown" in start_warnings(starting_from(model))[0]


@pytest.mark.parametrize(
    ("model", "origin"),
    [
        ({}, "public"),
        ({"backbone": "sam", "weights": "facebook/sam-vit-base"}, "public"),
        ({"backbone": "unet"}, "random"),
        ({"backbone": "monai.networks.nets:UNet"}, "random"),
        ({"backbone": "sam", "weights": "someone/medical-sam"}, "unknown"),
        ({"backbone": "unet", "weights": "/models/weights.safetensors"}, "unknown"),
        ({"backbone": "bundle", "weights": "/models/spleen"}, "unknown"),
        ({"backbone": "ours.nets:make"}, "unknown"),
    ],
)
def test_only_random_and_usual_public_weights_count_as_clean(model, origin):
    start = history_by_name(ModelConfig(**model))
    assert (start.origin, bool(start.not_covered)) == (origin, origin == "unknown")


def test_a_received_history_holds_no_markup_and_must_be_the_same_at_all_sites(bare, tmp_path):
    def naming(site):
        return lambda study: study["protection"][0].update(sites=[site])

    marked_up = edited(bare, tmp_path / "marked-up", naming("<img src=x>"))
    with pytest.raises(ConfigError, match="damaged"):
        start_warnings(starting_from(marked_up))
    with pytest.raises(InputError, match="damaged"):
        secure_fl.load_model(marked_up)
    odd = edited(bare, tmp_path / "odd", naming("a-_b_-c"))
    page = MarkdownIt().render(card(simulate(tmp_path / "run", starting_from(odd, 1))))
    assert page.count("a-_b_-c") == 2
    assert _shape(starting_from(odd)) != _shape(starting_from(bare))


def test_finish_after_round_1_of_20_gives_the_true_count_and_a_warning_everywhere(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: LocalJob())
    config = tiny_study(rounds=20, global_model=True, **PLAIN)
    stop(tmp_path, config, "position", 2)
    early = "Training ended early, after round 1 of 20"
    model, why = tmp_path / "sites/site-a/model", "operator ended the run"
    assert main(["finish", str(tmp_path)]) == 0
    for text in (capsys.readouterr().out, card(model), secure_fl.status(model.parent).text):
        assert f"Warning: {early}, because the site's {why}" in text
    assert "this site trained in 1 and merged a sum in 1" in card(model)
    assert early in card(model.with_name("global"))
    assert f"round 1 of 20: the site's {why}" in warnings(tmp_path)["ended_early"]

    (study := tmp_path / "study.yaml").write_text(config.model_dump_json())
    assert main(["simulate", str(study), "--out", str(tmp_path), "--resume"]) == 0
    for text in (capsys.readouterr().out, secure_fl.status(tmp_path).text):
        assert "Warning at site-a (round 1 of 20), site-b" in text
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["sites"]["site-c"]["warnings"] == ["ended_early"]


def test_a_spent_budget_is_named_as_the_cause(tmp_path):
    config = tiny_study(1, rounds=3, dp=DP | {"epsilon": 4})
    policy = make_homes(config, epsilon_cap=8, smallest_cohort=1)["site-a"]
    Rig(tmp_path / "earlier").run(config)
    stop(tmp_path / "out", config, "position", 2, real=True)
    spent = epsilon(read_ledger(site_home("site-a") / "ledger").releases(), policy.delta_cap)
    amend_policy(policy, epsilon_cap=spent + 0.01)
    summary = Rig(tmp_path / "out", learners=None).run(config, resume=True)
    assert summary.sites["site-a"].warnings == ("ended_early",)
    (model,) = run_folder("site-a").parent.glob("*/model/model.json")
    assert "round 1 of 3, because the site's privacy budget was spent" in card(model.parent)
    assert "budget was spent" in warnings(model.parents[1])["ended_early"]


@pytest.mark.parametrize(
    ("last", "code", "text"),
    [(0, "untrained", "The model is untrained"), (1, "ended_early", "because the site was absent")],
)
def test_a_site_that_was_absent_says_so(tmp_path, last, code, text):
    away = {3: {"fault": {"kind": "crash", "start_round": last + 1}}}
    simulate(tmp_path, tiny_study(4, at=away, absence="continue", **PLAIN))
    model = tmp_path / "sites/site-d/model"
    assert text in card(model)
    assert history(model).studies[0].rounds.trained == last
    assert [site.warnings for site in read_summary(tmp_path).sites.values()] == [
        (),
        (),
        (),
        (code,),
    ]
    assert warnings(tmp_path)[code].startswith("At site-d: ")


def test_an_untrained_model_is_not_tailored_on_patients(tmp_path):
    away = {"fault": {"kind": "crash", "start_round": 1}}
    config = tiny_study(5, at={3: away, 4: away}, absence="continue", fca={"tailoring": 1})
    assert config.tailoring_rounds
    simulate(tmp_path, config)
    trained, *untrained = (
        json.loads((tmp_path / f"sites/site-{each}/model/model.json").read_text())["weights_sha256"]
        for each in "ade"
    )
    assert untrained[0] == untrained[1] != trained
