"""A job's part in a study's results, which it takes from the files of its own evaluation."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from secure_fl.config.results import scope_of
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.config.text import fold_id
from secure_fl.data.samples import SiteData, Split
from secure_fl.federation import work
from secure_fl.jobs.alone import compare_with_alone
from secure_fl.jobs.gate_link import GateLink
from secure_fl.results.compose import compose
from secure_fl.results.patients import curves, tested
from secure_fl.results.repeats import Repeats
from secure_fl.results.report import write_results
from secure_fl.results.sums import Figures, Order
from secure_fl.results.tally import Patient, Patients, tally
from secure_fl.storage.finding import read_finding


class Reporter:
    """`scores` is the folder of the run that is reported on: `folder`, or an earlier run's."""

    def __init__(
        self,
        config: StudyConfig,
        site: SiteConfig,
        data: SiteData,
        device: str,
        home: Path,
        folder: Path,
        scores: Path,
    ) -> None:
        self._config, self._site, self._data, self._device = config, site, data, device
        self._home, self._folder, self._scores = home, folder, scores

    def contribute(self, gate: GateLink, request: work.Make) -> work.Made:
        order = Order.model_validate_json(bytes.fromhex(request.outcome))
        self.check_repeat()
        if order.stage == "scores":
            self._repeats.record()
        for name, vector in tally(self._config, order, self._patients).items():
            gate.secure_sum(name, vector)
        return work.Made()

    def check_repeat(self) -> None:
        """Under DP every release has noise of its own, so it may cover other patients."""
        if not scope_of(self._config).private:
            self._repeats.check()

    def keep(self, request: work.Released) -> None:
        figures = Figures.model_validate_json(request.figures)
        write_results(self._folder, compose(self._config, figures, request.run))

    @cached_property
    def _repeats(self) -> Repeats:
        return Repeats(self._config, self._data, self._folder, self._scores)

    @cached_property
    def _patients(self) -> Patients:
        config, data = self._config, self._data
        if config.results and config.results.against_alone:
            compare_with_alone(config, self._site, data, self._device, self._home, self._folder)
        # Only this study's own test patients count, since under DP only they are charged.
        test = tested(config, self._scores, dict(self._described(data.test)))
        if scope_of(config).private or not (config.rounds or self._scores != self._folder):
            return Patients(test)
        others = [each for split in (data.train, data.val) for _, each in self._described(split)]
        points = curves(self._folder, config.rounds)
        finding = read_finding(self._scores)
        at_fault = finding is not None and finding.standing in ("aside", "overruled")
        return Patients(test, others, len(data.val.patients) if points else 0, points, at_fault)

    def _described(self, split: Split) -> Iterator[tuple[str, Patient]]:
        for positions in split.patients:
            key = fold_id(split.origins[positions[0]].patient)
            images = positions if self._config.task == "classification" else ()
            classes = {int(split.samples[position].label) for position in images}
            yield key, Patient(self._data.subgroups[key], tuple(sorted(classes)))
