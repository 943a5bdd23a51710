"""Sites that only train, and sites that only test."""

import json

import numpy as np
import pytest
from pydantic import ValidationError
from safetensors.numpy import load_file

import secure_fl
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError, InputError
from secure_fl.models.build import build_network
from tests.data.files import manifest, paired, study
from tests.studies import tiny_study

TESTER, TRAINER = {"role": "test_only"}, {"role": "train_only"}


def one_patient(folder, first):
    return str(manifest(paired(folder, 1, first=first), [(first, "p")], "image,label,patient"))


@pytest.mark.parametrize("dp", [None, {"epsilon": 8, "steps": 1}])
def test_one_patient_is_enough_for_either_role_and_the_tester_sends_no_update(dp, tmp_path):
    at = {
        0: {**TESTER, "data": one_patient(tmp_path / "a", 0)},
        1: {**TRAINER, "data": one_patient(tmp_path / "b", 1)},
    }
    config, out = tiny_study(4, at=at, dp=dp, merge="average", screening="none"), tmp_path / "run"
    assert not secure_fl.check(config).problems
    sites = secure_fl.simulate(config, out=out, progress=False).sites

    assert [site.status for site in sites.values()] == ["finished"] * 4
    assert ["dice" in site.metrics for site in sites.values()] == [True, False, True, True]
    assert [bool(site.epsilon) for site in sites.values()] == [False, *[bool(dp)] * 3]
    assert '"upload"' not in (out / "sites/site-a/journal.jsonl").read_text()
    assert '"upload"' in (out / "sites/site-b/journal.jsonl").read_text()
    assert "has not been tested" in (out / "sites/site-b/model/README.md").read_text()
    ours, theirs = (load_file(out / f"sites/site-{n}/model/weights.safetensors") for n in "ac")
    assert all(np.allclose(ours[name], theirs[name], atol=2e-3) for name in ours)

    audit = secure_fl.audit_run(out)
    assert not [finding for finding in audit.findings if finding.level == "failure"]
    plan = secure_fl.plan(config, out=tmp_path / "plan")
    for codes in ({f.code for f in audit.findings}, {f.code for f in plan.warnings}):
        assert "peer_visibility" not in codes
        assert ("no_dp" in codes) == (dp is None)
    assert plan.traffic.upload_bytes["site-a"] == 0
    assert not json.dumps(json.loads((out / "summary.json").read_text())).count("NaN")


def test_a_tester_hides_nobody():
    for grouping in ({}, {"cohort_size": "all"}, {"cohorts": [["site-a", "site-b", "site-c"]]}):
        with pytest.raises(ValidationError, match=r"cohort of 2.*`test_only` site sends nothing"):
            tiny_study(3, at={1: TESTER}, **grouping)
    with pytest.raises(ValidationError, match="cohort of 1"):
        tiny_study(2, at={1: TESTER})
    trainers = ("site-a", "site-c", "site-d")
    for cohorts in (None, [trainers], [["site-b"], trainers], [["site-b", *trainers]]):
        config = tiny_study(4, at={1: TESTER}, cohorts=cohorts)
        assert config.cohort_members == (trainers, ("site-b",))
        assert config.summed_cohorts == (trainers,)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"merge": "none"}, "keeps weights at each site"),
        ({"merge": "fca_binary"}, "keeps weights at each site"),
        ({"model": {"local": "readout"}}, "`model.local` or"),
        ({"at": {0: {**TESTER, "dp": {"epsilon": 1}}}}, "no use for its own `dp`"),
        ({"at": dict.fromkeys(range(4), TESTER)}, "all are `test_only`"),
    ],
)
def test_a_study_that_would_leave_a_tester_without_a_model_is_refused(settings, cause):
    with pytest.raises(ValidationError, match=cause):
        tiny_study(4, **{"at": {0: TESTER}} | settings)


def test_a_tester_cannot_have_batch_statistics():
    model = {"backbone": "tests.models.own:with_batch_norm"}
    with pytest.raises(ConfigError, match="norm learns statistics"):
        build_network(tiny_study(4, at={0: TESTER}, model=model))
    build_network(tiny_study(4, at={0: TESTER}, model=model | {"frozen": "norm"}))


def sizes(data, role, home):
    config = study(data)
    site = config.sites[0].model_copy(update=role)
    loaded = load_site(config, site, home)
    return [len(split.patients) for split in (loaded.train, loaded.val, loaded.test)]


def test_no_role_moves_a_patient_from_a_side_that_an_earlier_run_gave_them(tmp_path):
    data, home = paired(tmp_path / "data", 7), tmp_path / "home"
    assert sizes(data, TRAINER, None) == [7, 0, 0]
    assert sizes(data, TESTER, home) == [0, 0, 7]
    assert sizes(data, {}, home) == [5, 1, 1]
    assert sizes(data, TRAINER, home) == [5, 1, 0]
    assert sizes(data, TESTER, home) == [0, 0, 7]
    assert sizes(data, {}, home) == [5, 1, 1]


def test_a_comparison_scores_only_sites_that_both_train_and_test(tmp_path):
    def compared(at, method="alone", **settings):
        config = tiny_study(4, at=at, rounds=1, **settings)
        return secure_fl.compare(config, out=tmp_path, methods=[method], seeds=1)

    with pytest.raises(InputError, match="site-a only tests"):
        compared({0: TESTER})
    with pytest.raises(InputError, match="all are `train_only`"):
        compared(dict.fromkeys(range(4), TRAINER))
    with pytest.raises(InputError, match="cannot pool"):
        compared({0: {"annotates": "a"}}, "pooled", classes=["none", "a", "b"])
    with pytest.raises(ConfigError, match="unfair"):
        compared({}, training={"keep": "best"})
    assert list(compared({0: TRAINER}).rows[0].by_site) == ["site-b", "site-c", "site-d"]
