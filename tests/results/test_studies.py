"""Whole studies that release results."""

import json

import numpy as np
import pytest
from PIL import Image

import secure_fl
from secure_fl.coordinator.run import SitesLeftOut
from secure_fl.data.site import read_site
from secure_fl.errors import ConfigError, DataError, RunError
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.gate.admission import broken_terms
from secure_fl.operations.approval import Choices, propose_update
from secure_fl.operations.local import set_up
from secure_fl.reports.plan import plan_from_settings
from secure_fl.results.repeats import Repeats
from secure_fl.results.report import read_results
from secure_fl.storage.checkpoints import read_checkpoint, write_checkpoint
from secure_fl.storage.finding import Finding, write_finding
from tests.federation.harness import DriverKilled, Rig, make_homes, once, run_folder
from tests.studies import tiny_study

RARE = "Fabry disease"


def manifest(folder, site):
    """Eight test patients. Site 0 also has one with a rare diagnosis."""
    folder.mkdir(parents=True)
    rng, rows = np.random.default_rng(site), ["image,label,patient,split,Diagnosis,age"]
    for number, side in enumerate(["train"] * 4 + ["val"] * 4 + ["test"] * 8):
        mask = np.zeros((16, 16), np.uint8)
        top, left = rng.integers(0, 8, 2)
        mask[top : top + 8, left : left + 8] = 1
        image = rng.integers(0, 100, mask.shape, dtype=np.uint8) + 120 * mask
        Image.fromarray(image).save(folder / f"{number}.png")
        Image.fromarray(mask).save(folder / f"{number}-mask.png")
        kind = RARE if (site, number) == (0, 0) else ("DCM", "HCM")[number % 2]
        rows.append(
            f"{number}.png,{number}-mask.png,p{number},{side},{kind},{30 + 35 * (number % 2)}"
        )
    (folder / "manifest.csv").write_text("\n".join(rows))
    return str(folder / "manifest.csv")


@pytest.fixture
def study(tmp_path):
    at = {site: {"data": manifest(tmp_path / f"data-{site}", site)} for site in range(3)}

    def make(role="train_and_test", **settings):
        sites = {site: own | {"role": role} for site, own in at.items()}
        return tiny_study(
            at=sites, **{"rounds": 1, "results": {"subgroups": ["diagnosis"]}} | settings
        )

    return make


def dice(out, name="evaluation.json", parity=(0, 1)):
    rows = (
        row
        for path in out.glob(f"sites/*/{name}")
        for row in json.loads(path.read_text())["patients"]
    )
    return np.mean([row["dice"] for row in rows if int(row["patient"][1:]) % 2 in parity])


def test_results_equal_the_sites_own_files_and_the_model_arrives(study, tmp_path):
    wanted = {"subgroups": ["diagnosis", "age"], "bands": {"age": [50]}, "against_alone": True}
    config, out = (
        study(results=wanted | {"release_model": True}, global_model=True),
        tmp_path / "out",
    )
    secure_fl.simulate(config, out=out, progress=False)
    stored = json.loads((out / "results.json").read_text())
    assert stored["overall"]["patients"] == 24
    assert stored["overall"]["dice"] == pytest.approx(dice(out), abs=1e-7)
    assert stored["overall"]["gain"] == pytest.approx(
        dice(out) - dice(out, "evaluation-alone.json"), abs=1e-7
    )
    assert stored["overall"]["global_model"] == pytest.approx(dice(out, "evaluation-global.json"))
    for column, value in ("diagnosis", "HCM"), ("age", "50 and over"):
        assert stored["subgroups"][column][value]["dice"] == pytest.approx(dice(out, parity=[1]))
    assert stored["population"]["development"]["patients"] == 24 and len(stored["curves"]) == 1
    assert read_results(out / "sites" / "site-b") == read_results(out)
    for name in ("weights.safetensors", "model.json", "README.md"):
        assert (out / "global" / name).read_bytes() == (
            out / "sites/site-a/global" / name
        ).read_bytes()
    assert "HCM" in (out / "results.html").read_text()
    others = (p for p in out.rglob("*") if p.is_file() and "site-a" not in p.parts)
    assert not [path for path in others if RARE.encode() in path.read_bytes()]
    assert not [
        each.problems for each in secure_fl.audit_run(out, leakage=False).checks if each.problems
    ]


def test_a_site_lost_while_pooling_costs_no_model_and_the_results_follow_later(study, tmp_path):
    config, out = study(), tmp_path / "out"
    make_homes(config, configurations=(config.digest().hex(),))
    pooled = []

    def gone(exchange):
        pooled.extend([exchange] * exchange.at("pool", party="site-b", slot=None))
        return "away" if exchange.party == "site-b" and len(pooled) > 8 else None

    with pytest.raises(SitesLeftOut, match=r"there are no results.*site-b"):
        Rig(out, gone, learners=None).coordinate(config)
    assert all((run_folder(name) / "model").is_dir() for name in config.site_names)
    assert read_results(out) is None
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "pool", skip=29, slot=None), learners=None).coordinate(config)
    Rig(out, once("dies_after", "add", skip=1, slot=None), learners=None).coordinate(config)
    assert read_results(out).subgroups["diagnosis"]["DCM"].patients == 12


def test_a_site_gives_no_second_total_over_other_patients(study, tmp_path):
    config, out = study(results={}), tmp_path / "out"
    with pytest.raises(DriverKilled):
        Rig(out, once("kills_driver", "release", slot=None), learners=None).simulate(config)
    listed = tmp_path / "data-1" / "manifest.csv"
    listed.write_text(listed.read_text().rpartition("\n")[0])
    rig = Rig(out, learners=None)
    with pytest.raises(SitesLeftOut, match="site-b began to pool the results with other"):
        rig.simulate(config, resume=True)
    assert not [e for e in rig.exchanges if e.at("pool", party="site-b", slot=None) and e.parcel]


def test_a_runs_scores_are_not_pooled_again_over_other_sites_patients_or_bands(study, tmp_path):
    first, results = tmp_path / "first", {"subgroups": ["age"], "bands": {"age": [40]}}
    Rig(first, learners=None).simulate(study(results=results))
    again = study(rounds=0, results=results | {"of_run": str(first)})
    site = again.sites[1]

    def check(config):
        data = read_site(config, site, tmp_path / "home", None)
        Repeats(config, data, tmp_path / "again", first / "sites" / site.name).check()

    check(again)
    with pytest.raises(DataError, match="with other sites"):
        check(again.model_copy(update={"sites": again.sites[:2]}))
    moved = study(rounds=0, results=results | {"of_run": str(first), "bands": {"age": [70]}})
    with pytest.raises(DataError, match="with other values or bands of 'age'"):
        check(moved)

    listed = tmp_path / "data-1" / "manifest.csv"
    listed.write_text(listed.read_text().rpartition("\n")[0])
    with pytest.raises(DataError, match="site-b"):
        Rig(tmp_path / "again").simulate(again)
    rig = Rig(first, learners=None)
    with pytest.raises((DataError, SitesLeftOut), match="site-b"):
        rig.simulate(study(rounds=2, results=results), resume=True)
    assert "with other test patients" in (first / "sites" / "site-b" / "site.log").read_text()
    assert not [e for e in rig.exchanges if e.at("pool", party="site-b", slot=None) and e.parcel]
    assert read_results(first).rounds == 1


def test_a_model_that_is_not_the_mean_of_the_sums_does_not_leave(study, tmp_path):
    config = study(results={"release_model": True}, global_model=True, screening="none")

    def swap(exchange):
        if exchange.request.get("model") and exchange.party != AGGREGATOR:
            stored = read_checkpoint(path := rig.site(exchange.party) / "global.safetensors")
            stored.arrays["weights"] = stored.arrays["weights"] + 1
            write_checkpoint(path, stored)

    (rig := Rig(tmp_path / "out", swap, learners=None)).simulate(config)
    assert "The global model is not released" in rig.notices
    assert not [each for each in rig.exchanges if each.request.get("model") and each.parcel]


@pytest.mark.parametrize("results", [None, {}])
def test_a_site_releases_nothing_that_the_study_does_not_name(study, tmp_path, results):
    def ask(exchange):
        if exchange.at("finish"):
            asked.append(exchange)
            exchange.request = {"step": "pool", "model": True} if asked[3:] else exchange.request

    asked, rig = [], Rig(tmp_path / "out", ask, learners=None)
    with pytest.raises(RunError):
        rig.simulate(study(results=results, global_model=True))
    assert {(json.loads(each.reply)["code"], each.parcel) for each in asked[3:]} == {
        ("protocol", ())
    }


def test_results_need_an_approval_and_keep_to_a_policy_that_demands_dp(study, tmp_path):
    config = study()
    policies = make_homes(config)
    with pytest.raises(ConfigError, match="`configurations`"):
        Rig(tmp_path / "out").run(config)
    evaluating = study("test_only", rounds=0, results={"of_run": "20260101-000000-00000000"})
    strict = policies["site-a"].model_copy(update={"require_dp": True})
    assert "policy_require_dp" in broken_terms("site-a", evaluating, strict)


def test_a_missing_column_is_found_before_any_training(study, tmp_path):
    rig = Rig(tmp_path / "out")
    with pytest.raises(DataError):
        rig.simulate(study(results={"subgroups": ["sex"]}))
    assert "the data has no column 'sex'" in (rig.site("site-a") / "site.log").read_text()
    assert not [each for each in rig.exchanges if each.at("contribute")]


def test_a_study_that_only_evaluates_scores_an_earlier_run_or_a_given_model(study, tmp_path):
    first = tmp_path / "first"
    secure_fl.simulate(study(results=None), out=first, progress=False)
    assert read_results(first) is None
    later = study(rounds=0, results={"subgroups": ["diagnosis"], "of_run": str(first)})
    secure_fl.simulate(later, out=tmp_path / "later", progress=False)
    cell = read_results(tmp_path / "later").subgroups["diagnosis"]["DCM"]
    assert cell.dice == pytest.approx(dice(first, parity=[0]))
    finding = Finding(round=1, kind="weights", reason="", standing="aside")
    write_finding(first / "sites" / "site-c", finding)
    with pytest.raises(DataError, match="site-c"):
        Rig(tmp_path / "doubtful").simulate(later)
    overruled = finding.model_copy(update={"kind": "flipped", "standing": "overruled"})
    write_finding(first / "sites" / "site-c", overruled)
    Rig(marked := tmp_path / "marked", learners=None).simulate(later)
    for folder in marked, marked / "sites" / "site-a":
        assert "labels_disagree" in read_results(folder).warnings[0]
        assert "labels_disagree" in (folder / "results.csv").read_text().splitlines()[1]

    given, out = first / "sites" / "site-a" / "model", tmp_path / "given"
    model = later.model.model_dump() | {"weights": str(given)}
    summary = secure_fl.simulate(study("test_only", rounds=0, model=model), out=out, progress=False)
    alone = secure_fl.evaluate(given, tmp_path / "data-1" / "manifest.csv", out=tmp_path / "own")
    assert summary.sites["site-b"].metrics["dice"] == alone["dice"]
    assert not summary.sites["site-b"].warnings
    overall = read_results(out).overall
    assert (overall.patients, overall.dice) == (48, pytest.approx(dice(out)))
    assert not [
        each.problems for each in secure_fl.audit_run(out, leakage=False).checks if each.problems
    ]
    with pytest.raises(ConfigError):
        Rig(tmp_path / "wrong").simulate(study(rounds=0, model=model, image_size=[32, 32]))
    assert "image_size: differs" in (tmp_path / "wrong/sites/site-a/site.log").read_text()


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"rounds": 0}, "needs `results`"),
        ({"rounds": 0, "results": {}}, "no model to evaluate"),
        ({"rounds": 0, "results": {"of_run": "x"}, "image_size": []}, "surveys nothing"),
        ({"results": {"of_run": "x"}}, "Set `rounds: 0`"),
        ({"results": {"release_model": True}}, "global_model: true"),
        ({"results": {"bands": {"age": [40]}}}, "list 'age' in `subgroups`"),
        ({"results": {"subgroups": ["age"], "bands": {"age": [60, 40]}}}, "bands that rise"),
        ({"results": {}, "at": {0: {"dp": {"epsilon": 3}}}}, "site-b has no `dp`"),
    ],
)
def test_settings_that_do_not_fit_are_refused_with_a_remedy(settings, text):
    with pytest.raises(ValueError, match=text):
        tiny_study(**settings)


def test_approve_and_plan_say_what_is_released(tmp_path):
    results = {"subgroups": ["sex"], "release_model": True}
    config = set_up(tiny_study(results=results, global_model=True), tmp_path, "127.0.0.1")
    plan = plan_from_settings(config)
    assert {"pooling", "results", "model"} < {kind.type for kind in plan.messages}
    approving = propose_update(config, "site-a", tmp_path / "homes" / "site-a", Choices()).warnings
    for texts in approving, [warning.text for warning in plan.warnings]:
        assert any("by `sex`" in text and "It gets the global model" in text for text in texts)
