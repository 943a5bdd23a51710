"""`compare`: methods over seeds and fault scenarios, on the same splits."""

import hashlib
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from secure_fl import __version__
from secure_fl.config.planning import PlanningConfig
from secure_fl.config.study import StudyConfig
from secure_fl.data.measure import survey_of
from secure_fl.data.samples import SiteData
from secure_fl.data.site import load_site
from secure_fl.errors import ConfigError, DataError, InputError, RunError, SecureFLError
from secure_fl.federation.codes import Refusal
from secure_fl.jobs.device import choose_device
from secure_fl.lab.comparison.baselines import Baselines, check_model
from secure_fl.lab.comparison.methods import (
    GROUPS,
    Alone,
    Method,
    Oracle,
    Pooled,
    Product,
    parse_methods,
)
from secure_fl.lab.comparison.product import run_clear, run_encrypted
from secure_fl.lab.comparison.report import write_report
from secure_fl.lab.comparison.results import (
    Measured,
    Result,
    Settings,
    SplitName,
    as_compared,
    check_folder,
    claim,
    store,
    stored_results,
)
from secure_fl.lab.comparison.scenarios import Placement, Scenario, parse_scenarios, with_faults
from secure_fl.lab.comparison.statistics import Comparison, score_of, summarise
from secure_fl.lab.comparison.trial import Trial
from secure_fl.models.build import build_network
from secure_fl.planning.complete import completed
from secure_fl.planning.plan import plan_from
from secure_fl.storage.lock import lock_folder
from secure_fl.training.parameters import digest_of


@dataclass(frozen=True)
class _Run:
    method: Method
    scenario: Scenario
    seed: int

    @property
    def key(self) -> tuple[str, str, int]:
        return self.method.label, self.scenario.label, self.seed

    @property
    def config(self) -> StudyConfig:
        # Methods are compared with every site in every round, so none may stand aside.
        config = self.method.config.model_copy(update={"seed": self.seed, "second_opinion": False})
        return with_faults(config, self.scenario.faults)

    @property
    def work(self) -> str:
        """Hash what is computed. How sites fail does not count for a method that omits them."""
        options, config = self.method.options, self.config
        if isinstance(options, Alone | Pooled | Oracle):
            config = with_faults(config, {})
        left_out = [] if isinstance(options, Alone) else sorted(self.scenario.faults)
        parts = [type(options).__name__, options.model_dump(), config.agreed(), left_out]
        text = json.dumps([*parts, config.model.weights], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def result(self, measured: Measured) -> Result:
        return Result(
            method=self.method.label,
            encrypted=self.method.encrypted,
            cohorts=self.method.config.cohort_members if self.method.uses_cohorts else None,
            scenario=self.scenario.label,
            fault=self.scenario.fault,
            placement=self.scenario.placement,
            faulty=tuple(self.scenario.faults),
            seed=self.seed,
            work=self.work,
            measured=measured,
        )


class _Bench:
    """What all runs share: the data, its frozen features, and the work done so far."""

    def __init__(self, config: StudyConfig, split: SplitName) -> None:
        self._config, self._split = config, split
        try:
            self._device = choose_device(config.resources.wanted_device)
        except Refusal as refusal:
            raise ConfigError(str(refusal)) from None
        self._initial = digest_of(build_network(config, 0).state_dict()).hex()
        self._data = {site.name: load_site(config, site) for site in config.sites}
        scored = {site.name: self._data[site.name] for site in config.sites if site.tests}
        if empty := [name for name, data in scored.items() if not getattr(data, split).patients]:
            raise DataError(f"site {empty[0]}: has no {split} patients to score. Give it some")
        self._baselines = Baselines()

    def settings(self) -> Settings:
        return Settings(
            release=__version__,
            split=self._split,
            study={key: value for key, value in self._config.agreed().items() if key != "seed"},
            data={name: _fingerprint(data) for name, data in self._data.items()},
            initial_weights=self._initial,
        )

    def measure(self, run: _Run) -> Measured:
        began, options, config = time.process_time(), run.method.options, run.config
        if isinstance(options, Alone):
            # Scored once for all scenarios; each then reads its own honest sites.
            config = with_faults(config, {})
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="secure-fl-")))
            trial = Trial(config, self._data, self._split, self._device, scratch, cleanup)
            if run.method.encrypted:
                run_encrypted(trial)
            elif isinstance(options, Product | Oracle):
                run_clear(trial, oracle=isinstance(options, Oracle))
            else:
                self._baselines.run(trial, options)
        return Measured(
            sites={name: trial.scores[name] for name in config.site_names if name in trial.scores},
            tallies=trial.tallies(),
            cpu_seconds=round(time.process_time() - began, 2),
            screening_share=trial.screening_share,
        )


def _fingerprint(data: SiteData) -> str:
    digest = hashlib.sha256()
    for split in (data.train, data.val, data.test):
        digest.update(repr(split.patients).encode())
        for sample in split.samples:
            digest.update(sample.image.tobytes() + sample.label.tobytes())
    return digest.hexdigest()


def compare(
    config: StudyConfig,
    out: Path,
    *,
    methods: Sequence[str] = (),
    seeds: int = 5,
    split: SplitName = "test",
    cohort_sizes: Sequence[int | str] = (),
    faults: Sequence[str] = (),
    faulty: Sequence[int] = (),
    placements: Sequence[Placement] = ("packed",),
    against: Sequence[str] = (),
    progress: Callable[[str], None] = lambda line: None,
) -> Comparison:
    """Make the runs that `out` lacks, then report on all that it holds.

    Seeds count up from `config.seed`. A run that fails does not stop the others: the report is
    written without it, and then `RunError` is raised.
    """
    if not 1 <= seeds <= 1000 or config.seed + seeds > 2**32:
        raise InputError(f"--seeds {seeds}: give 1 to 1000, and keep `seed` + that below 2^32")
    if not config.rounds:
        raise ConfigError("rounds: with 0 nothing trains, so there is nothing to compare. Raise it")
    _check_sites(config)
    config = _planned(config) if config.needs_survey else config
    scenarios = parse_scenarios(config, faults, faulty, placements)
    chosen = parse_methods(methods or _usual_methods(config, scenarios), config, cohort_sizes)
    _check_fair(chosen)
    check_folder(out)
    bench = _Bench(as_compared(out, config), split)
    for method in chosen:
        check_model(method)
    # Seeds outermost, so that an interrupted comparison has whole pairs.
    grid = itertools.product(range(config.seed, config.seed + seeds), scenarios, chosen)
    runs = [_Run(method, scenario, seed) for seed, scenario, method in grid]
    out.mkdir(parents=True, exist_ok=True)
    with lock_folder(out):
        results = {(r.method, r.scenario, r.seed): r for r in stored_results(out)}
        claim(out, bench.settings(), adding=any(run.key not in results for run in runs))
        _check_references(against, {key[0] for key in (*results, *(run.key for run in runs))})
        failures = _complete(bench, runs, results, out, progress)
        synthetic = any(site.is_phantom for site in config.sites)
        metric = config.outputs.compared_by
        comparison = summarise(list(results.values()), metric, split, against, synthetic)
        write_report(comparison, out)
    if failures:
        raise RunError(
            f"{len(failures)} of {len(runs)} runs failed, and {out} reports the rest. "
            f"The first: {failures[0]}"
        )
    return comparison


def _planned(config: StudyConfig) -> StudyConfig:
    """Every method gets the settings that the survey would give without noise."""
    total = np.sum([survey_of(config, site) for site in config.sites], axis=0)
    planned = completed(config, plan_from(total, config))
    return planned.model_copy(update={"planning": PlanningConfig()})


def _check_sites(config: StudyConfig) -> None:
    if not any(site.tests for site in config.sites):
        raise InputError("sites: all are `train_only`, so no method could be scored. Let one test")
    if config.testers:
        raise InputError(
            f"sites: {config.testers[0]} only tests, so it has no model of its own for methods to "
            "differ in. Leave it out of the comparison"
        )


def _check_fair(chosen: Sequence[Method]) -> None:
    if any(method.config.training.keep == "best" for method in chosen):
        raise ConfigError(
            "training.keep: the baselines keep their last model, so `best` would make the "
            "comparison unfair. Use `--set training.keep=last`"
        )


def _usual_methods(config: StudyConfig, scenarios: Sequence[Scenario]) -> Sequence[str]:
    if any(scenario.faults for scenario in scenarios):
        return [name for name in GROUPS["robustness"] if name != "ntk" or not config.partial_sites]
    private = any(config.dp_at(name) for name in config.site_names)
    return ["alone", "fedavg", "study"] if private or config.partial_sites else ["tailoring"]


def _check_references(against: Sequence[str], labels: set[str]) -> None:
    # Plain `oracle` stands for an oracle of any cohort size.
    known = labels | {"oracle" for label in labels if label.startswith("oracle:")}
    if unknown := [label for label in against if label not in known]:
        raise InputError(
            f"--against {unknown[0]}: is not in this comparison. Choose from "
            f"{', '.join(sorted(labels))}"
        )


def _complete(
    bench: _Bench,
    runs: Sequence[_Run],
    results: dict[tuple[str, str, int], Result],
    out: Path,
    progress: Callable[[str], None],
) -> list[str]:
    """Add each missing run to `results` and to `out`. Returns what went wrong."""
    done = {result.work: result.measured for result in results.values()}
    missing = [run for run in runs if run.key not in results]
    progress(f"{len(runs)} runs, of which {len(runs) - len(missing)} are stored already.")
    failures = []
    for number, run in enumerate(missing, 1):
        name = f"{run.method.label}, {run.scenario.label}, seed {run.seed}"
        try:
            measured = done.get(run.work) or bench.measure(run)
        except SecureFLError as error:
            failures.append(f"{name}: {error}")
            progress(f"[{number}/{len(missing)}] {name}: failed: {error}")
            continue
        cost = "as before" if run.work in done else f"{measured.cpu_seconds:.0f} CPU-s"
        results[run.key] = result = run.result(measured)
        store(out, result)
        done[run.work] = measured
        progress(f"[{number}/{len(missing)}] {name}: {score_of(result):.2f} ({cost})")
    return failures
