"""`compare` from end to end, on tiny generated images."""

import json

import numpy as np
import pytest
import yaml
from PIL import Image

from secure_fl.cli.main import main
from secure_fl.config.study import StudyConfig
from secure_fl.data.site import load_site
from secure_fl.errors import InputError, RunError
from secure_fl.evaluation.evaluate import evaluate
from secure_fl.lab.comparison import compare as compare_module
from secure_fl.lab.comparison.compare import compare
from secure_fl.lab.comparison.methods import METHODS, parse_methods
from secure_fl.lab.comparison.results import stored_results
from secure_fl.lab.comparison.scenarios import failing_order
from secure_fl.lab.comparison.trial import Trial
from secure_fl.training.learner import Learner
from secure_fl.training.step import Step

MODEL = {"backbone": "unet", "arguments": {"channels": [4, 4], "strides": [2], "num_res_units": 0}}


def settings(sites=3, **changes):
    return {
        "classes": ["background", "organ"],
        "image_size": [16, 16],
        "model": MODEL,
        "training": {"steps": 2, "learning_rate": 0.02, "augmentation": {"views": 1}},
        "sites": [{"name": f"s{i}", "data": f"phantom:{i + 1}:{8 + 4 * i}"} for i in range(sites)],
        "rounds": 3,
        **changes,
    }


# Adam would blow a rounding error in a tiny gradient up to a whole step.
PLAIN_SGD = {**settings()["training"], "optimiser": "sgd"}


def study(sites=3, **changes):
    return StudyConfig.model_validate(settings(sites, **changes))


@pytest.fixture(autouse=True)
def plots_only_where_asked(request, monkeypatch):
    if "plots" not in request.node.name:
        monkeypatch.setattr("secure_fl.lab.comparison.plots.write_plots", lambda *_: [])


@pytest.fixture(scope="module", autouse=True)
def images_generated_once():
    made = {}

    def load(config, site):
        key = config.task, site.name, site.data
        made[key] = made.get(key) or load_site(config, site)
        return made[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compare_module, "load_site", load)
        yield


@pytest.fixture
def final_weights(monkeypatch, tmp_path):
    """Runs one method, and returns the weights that each honest site was scored with."""
    seen, score = {}, Trial.score

    def watched(trial, name, learner):
        if trial.config.site(name).fault is None:
            seen[name] = learner.weights()
        score(trial, name, learner)

    def run(method, config=None, **options):
        seen.clear()
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        compare(config or study(), out, methods=[method], seeds=1, **options)
        return np.stack([seen[name] for name in sorted(seen)])

    monkeypatch.setattr(Trial, "score", watched)
    return run


def test_the_command_runs_every_method_and_writes_tables_and_plots(tmp_path, capsys):
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings(rounds=2)))
    command = ["compare", str(tmp_path / "study.yaml"), "--out", str(tmp_path / "out"), "--seeds=1"]

    assert main([*command, "--methods", *METHODS]) == 0
    assert main([*command, "--methods", "fedavg", "--faults", "sign_flip", "nan"]) == 0

    rows = json.loads((tmp_path / "out" / "compare.json").read_text())["rows"]
    assert [row["method"] for row in rows] == [*METHODS, "fedavg", "fedavg"]
    assert {row["method"] for row in rows if row["encrypted"]} == {
        *("average", "fca_binary", "fca_smooth", "unscreened", "ntk", "guarded", "study")
    }
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("worst site", "vs fedavg", "synthetic"))
    for name in ("scores", "faults", "faults-sign_flip-packed"):
        assert f"({name}.png)" in (tmp_path / "out" / "compare.md").read_text()
        assert np.asarray(Image.open(tmp_path / "out" / f"{name}.png")).std() > 0


@pytest.mark.parametrize("merge", ["average", "fca_smooth", "fca_binary"])
def test_sums_in_the_clear_give_the_encrypted_runs_weights(final_weights, merge):
    fca = {"warmup_rounds": 1, "temperature": 1, "specificity": 0.01}
    config = study(6, merge=merge, training=PLAIN_SGD, fca=fca, rounds=2)
    encrypted, clear = final_weights("study", config), final_weights("study:sums=clear", config)
    assert 0 < np.abs(encrypted - clear).max() < 0.02 * np.abs(clear).max()


def test_fedavg_is_the_mean_of_one_round_alone_weighted_by_images(final_weights):
    config = study(rounds=1)
    alone = final_weights("alone", config)
    images = [len(load_site(config, site).train.samples) for site in config.sites]
    for method, weights in (("fedavg", images), ("fedavg:weighting=sites", None)):
        expected = np.average(alone, axis=0, weights=weights)
        np.testing.assert_allclose(final_weights(method, config), [expected] * 3, atol=1e-6)
    np.testing.assert_allclose(final_weights("median", config)[0], np.median(alone, 0), atol=1e-6)


def test_the_pull_of_fedprox_and_ditto_spans_their_two_ends(final_weights):
    fedavg, alone = final_weights("fedavg"), final_weights("alone")
    np.testing.assert_allclose(final_weights("fedprox:mu=0"), fedavg, atol=1e-6)
    np.testing.assert_allclose(final_weights("ditto:mu=0"), alone, atol=1e-6)
    assert np.linalg.norm(final_weights("fedprox:mu=10")) < np.linalg.norm(fedavg)
    assert final_weights("ditto:mu=10").std(axis=0).mean() < alone.std(axis=0).mean()


def test_fine_tuning_starts_from_fedavg(final_weights):
    gap = np.abs(final_weights("fedavg_ft:rate=0.001") - final_weights("fedavg"))
    assert 0 < gap.max() < 1e-3


def test_pooled_takes_all_images_and_all_steps(final_weights, monkeypatch):
    steps, step = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, b: steps.append(self) or step(self, b))
    sizes, fit = set(), Learner._fit

    def counting(self, round_):
        sizes.add(len(self.data.train.samples))
        return fit(self, round_)

    monkeypatch.setattr(Learner, "_fit", counting)
    assert not np.ptp(final_weights("pooled"), axis=0).any()
    config = study()
    images = sum(len(load_site(config, site).train.samples) for site in config.sites)
    assert (len(steps), sizes) == (3 * 2 * 3, {images})


def test_the_oracle_drops_the_whole_cohort_of_a_faulty_site(final_weights):
    options = {"faults": ["sign_flip"], "faulty": [2], "placements": ["spread"]}
    oracle = final_weights("oracle", config := study(6, training=PLAIN_SGD), **options)
    np.testing.assert_allclose(oracle, final_weights("alone", config)[[0, 1, 3, 4]], atol=1e-6)


def test_faulty_sites_are_packed_or_spread_over_the_studys_cohorts():
    assert failing_order(study(7), "packed")[:4] == ["s6", "s5", "s4", "s3"]
    assert failing_order(study(7), "spread") == ["s6", "s3", "s5", "s2", "s4", "s1", "s0"]


def test_decisions_of_honest_sites_are_counted_against_the_faults_that_fired(tmp_path):
    faults = ["sign_flip:start_round=3"]
    options = {"methods": ["guarded"], "cohort_sizes": [1], "faults": faults}
    (row,) = compare(study(), tmp_path, seeds=1, **options).rows
    # Two honest judges, each with two candidates a round, of which one is faulty in round 3.
    assert row.errors.false_acceptance.of == 2
    assert row.errors.false_rejection.of == 6
    assert row.errors.first_round_false_rejection.of == 4
    assert 0 < row.screening_share < 1


def test_an_interrupted_comparison_goes_on_to_the_same_figures(tmp_path):
    options = {"methods": ["alone", "fedavg", "ditto"], "seeds": 2}

    def interrupt(line):
        if line.startswith("[2/"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(study(), tmp_path / "a", **options, progress=interrupt)
    lines = []
    resumed = compare(study(), tmp_path / "a", **options, progress=lines.append)

    assert lines[0] == "6 runs, of which 2 are stored already."
    assert len(lines) == 5
    assert resumed == compare(study(), tmp_path / "b", **options)


def test_equal_work_is_done_once(tmp_path, monkeypatch):
    measured, measure = [], compare_module._Bench.measure
    monkeypatch.setattr(
        compare_module._Bench,
        "measure",
        lambda self, run: measured.append(run) or measure(self, run),
    )
    methods = ["alone", "oracle", "study:sums=clear", "guarded:sums=clear"]
    compare(study(), tmp_path, methods=methods, seeds=1, faults=["noise", "sign_flip"])
    assert len(stored_results(tmp_path)) == 8
    assert [run.method.label for run in measured] == [*methods[:3], methods[2]]


def test_tuning_never_scores_a_test_patient(tmp_path, monkeypatch):
    splits = []
    monkeypatch.setattr(
        "secure_fl.lab.comparison.trial.evaluate", lambda *a: splits.append(a[-1]) or evaluate(*a)
    )
    monkeypatch.setattr("secure_fl.jobs.finish.evaluate", lambda *_: splits.append("test"))
    compare(study(rounds=1), tmp_path, methods=["fedavg", "study"], seeds=1, split="val")
    assert splits == ["val"] * 6


def test_a_folder_made_otherwise_is_refused_and_left_as_it_was(tmp_path):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    compare(study(rounds=1), tmp_path, methods=["alone"], seeds=1)
    before, moved = files(), settings(rounds=1)
    moved["sites"][0]["data"] = "phantom:9:8"
    for config, split, cause in (
        (study(rounds=2), "test", "rounds was 1, is 2"),
        (study(rounds=1), "val", "split was test, is val"),
        (StudyConfig.model_validate(moved), "test", "data.s0 differs"),
    ):
        with pytest.raises(InputError, match=cause):
            compare(config, tmp_path, methods=["alone"], seeds=1, split=split)
    with pytest.raises(InputError, match="holds files, and no comparison"):
        compare(study(), tmp_path / "results")
    assert files() == before


def test_another_releases_folder_is_reported_on_but_takes_no_new_run(tmp_path):
    options = {"methods": ["alone"], "seeds": 1}
    first, path = compare(study(rounds=1), tmp_path, **options), tmp_path / "settings.json"
    older = {"release": "0.1.0", "initial_weights": "0" * 64}
    path.write_text(json.dumps(json.loads(path.read_text()) | older))
    assert compare(study(rounds=1), tmp_path, **options) == first
    with pytest.raises(InputError, match=r"made by release 0\.1\.0"):
        compare(study(rounds=1), tmp_path, methods=["fedavg"], seeds=1)
    with pytest.raises(InputError, match="rounds was 1, is 2"):
        compare(study(rounds=2), tmp_path, **options)


def test_a_folder_made_with_older_defaults_is_still_reported_on(tmp_path):
    options = {"methods": ["alone"], "seeds": 1}
    first = compare(study(rounds=1, fca={"tailoring": 0}), tmp_path, **options)
    stored = json.loads((path := tmp_path / "settings.json").read_text())
    del stored["study"]["fca"]["tailoring"], stored["study"]["about"]
    stored["study"]["version"] = 1
    path.write_text(json.dumps(stored | {"version": 1, "release": "0.1.0"}))
    assert compare(study(rounds=1), tmp_path, **options) == first


def test_a_run_that_fails_does_not_stop_the_rest(tmp_path):
    methods = ["study:quantisation.weights=0.000001", "alone"]
    with pytest.raises(RunError, match=r"1 of 2 runs failed.*quantisation\.weights: in 3 rounds"):
        compare(study(), tmp_path, methods=methods, seeds=1)
    assert "alone" in (tmp_path / "compare.md").read_text()


def test_classification_under_dp_is_scored_by_balanced_accuracy(tmp_path):
    config = study(task="classification", rounds=1, dp={"epsilon": 8})
    comparison = compare(config, tmp_path, seeds=1)
    assert comparison.metric == "balanced accuracy"
    assert [row.method for row in comparison.rows if row.accuracy is not None] == [
        *("alone", "fedavg", "study")
    ]


def test_a_study_with_a_global_model_can_be_compared():
    assert len(parse_methods(["tailoring"], study(global_model=True))) == 8


def test_faults_at_every_site_that_tests_are_refused(tmp_path):
    sites = settings()["sites"]
    sites[:2] = [site | {"role": "train_only"} for site in sites[:2]]
    config = StudyConfig.model_validate(settings() | {"sites": sites})
    with pytest.raises(InputError, match="all that have test patients would be faulty"):
        compare(config, tmp_path, methods=["fedavg"], faults=["noise"])


def test_the_oracle_is_a_reference_at_any_cohort_size(tmp_path):
    options = {"methods": ["fedavg", "oracle"], "cohort_sizes": [1], "against": ["oracle"]}
    comparison = compare(study(rounds=1), tmp_path, seeds=1, **options)
    assert list(comparison.rows[0].against) == ["oracle"]


def test_options_and_study_settings_reach_one_method_only():
    texts = ["fedprox:mu=1e-2,training.augmentation.flip_axes=[0,1]", "balance:gamma=2", "ntk"]
    fedprox, balance, single, whole = parse_methods(texts, study(6), [1, "all"])
    assert (fedprox.options.mu, fedprox.config.training.augmentation.flip_axes) == (0.01, (0, 1))
    assert (balance.options.gamma, balance.config.gamma) == (2, 1)
    assert (single.label, len(single.config.cohort_members)) == ("ntk:cohort_size=1", 6)
    assert (whole.config.screening, len(whole.config.cohort_members)) == ("ntk", 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": ["FedAvg"]}, "Did you mean fedavg"),
        ({"methods": ["fedprox:0.1"]}, "write NAME:key=value"),
        ({"methods": ["fedprox:m=1"]}, r"one of its options \(weighting, mu\)"),
        ({"methods": ["fedprox:mu=-1"]}, "mu: Input should be greater"),
        ({"methods": ["fedavg:training.rate=1"]}, "training.rate"),
        ({"methods": ["fedavg:cohort_size=1"]}, "does not apply"),
        ({"methods": ["guarded:screening=ntk"]}, "does not apply"),
        ({"methods": ["alone:seed=1"]}, "the same for all methods"),
        ({"methods": ["alone:channel_names=[CT,PET]"]}, "the same for all methods"),
        ({"methods": ["alone:training.epochs=1"]}, "epochs=1: training: `steps` and `epochs`"),
        ({"methods": ["ditto:dp.epsilon=8"]}, "no form under DP"),
        ({"methods": ["ntk"], "cohort_sizes": ["0"]}, "cohort_size"),
        ({"methods": ["alone"], "against": ["krum"]}, "not in this comparison"),
        ({"faults": ["gremlin"]}, "Input should be 'noise'"),
        ({"faults": ["crash"]}, "secure-fl simulate"),
        ({"faults": ["noise"], "faulty": [3]}, "Give 0 to 2"),
        ({"faulty": [1]}, "Add `--faults"),
        ({"seeds": 0}, "give 1 to"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        compare(study(), tmp_path, **options)
    assert not stored_results(tmp_path)
