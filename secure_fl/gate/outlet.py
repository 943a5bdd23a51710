"""The gate's side of its job: each request, and the checks on all that the job hands over."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.typing import NDArray

from secure_fl.config.agreed import Study
from secure_fl.federation import work
from secure_fl.federation.codes import JobFailed, Refusal
from secure_fl.federation.events import DataWarning, DpPlan, LabelsChecked, Spent
from secure_fl.federation.messages import Scores
from secure_fl.federation.recorder import Recorder
from secure_fl.gate.noise import noised
from secure_fl.gate.record import RecordFile
from secure_fl.privacy.accounting import ReleaseKind
from secure_fl.privacy.spending import Budget
from secure_fl.protocol.errors import LocalError
from secure_fl.protocol.position import Standing
from secure_fl.protocol.sums import Quantity, Turn, Values, check_values

_Answer = TypeVar("_Answer", bound=work.Work)
_BudgetFor = Callable[[int | None], Budget]


class Outlet:
    """`budget_for` opens the budget for so many training patients. It is None without DP."""

    def __init__(
        self, job: work.Job, file: RecordFile, journal: Recorder, budget_for: _BudgetFor | None
    ) -> None:
        self._job, self._file, self._journal, self._budget_for = job, file, journal, budget_for
        self.budget: Budget | None = None
        self._wanted: set[str] = set()
        self._values: dict[str, NDArray[Any]] = {}
        self._paid_round, self._has_planned = 0, False

    def ask(self, request: work.Work, kind: type[_Answer]) -> _Answer:
        answer = self._job.call(request, self._serve)
        if isinstance(answer, work.Failed) and answer.code != "ok":
            raise JobFailed(answer.code)
        if type(answer) is not kind:
            raise _misbehaved(f"answered with {type(answer).__name__}")
        return answer

    def charge(self, round_: int) -> None:
        if self.budget and not self.budget.plan.joint:
            self._file.update(owes_noise=round_)
        if not (self.budget and self.budget.charge("gradients", round_)):
            raise Refusal("ledger", f"Round {round_} cannot be charged.")
        self._paid_round = round_

    def contribution(
        self, request: work.Make, quantities: tuple[Quantity, ...]
    ) -> tuple[Values, work.Made]:
        """Have the job fill a sum. The quantities come from the approved study, and bind it."""
        self._wanted, self._values = {quantity.name for quantity in quantities}, {}
        try:
            made = self.ask(request, work.Made)
            check_values(quantities, self._values)
            if self.budget and self.budget.paid["gradients"]:
                raise _misbehaved("trained without all of the round's noise")
            return self._values, made
        except LocalError as error:
            raise _misbehaved(f"gave values that the study does not allow: {error}") from None
        finally:
            self._wanted, self._values, self._paid_round = set(), {}, 0

    def noised(
        self, kind: ReleaseKind, turn: Turn, quantities: Sequence[Quantity], values: Values
    ) -> Values:
        """What may leave in place of `values`. See `gate.noise`. Without DP they are unchanged."""
        if not (self._budget_for and quantities):
            return values
        if not self.budget:
            self.budget = self._budget_for(None)
            self.record_plan()
        result = noised(self.budget, self._file, kind, turn, quantities, values)
        if kind != "gradients":
            self.record_spending(None)
        return result

    def record_plan(self) -> None:
        if self.budget:
            self._journal.record(DpPlan(**dataclasses.asdict(self.budget.plan)))

    def record_spending(self, round_: int | None) -> None:
        if budget := self.budget:
            mark, delta = budget.ledger.record.mark(), budget.plan.delta
            self._file.update(ledger=mark)
            line = Spent(round=round_, epsilon=budget.epsilon(), delta=delta, mark=mark)
            self._journal.record(line)

    def close(self) -> None:
        self._job.close()
        if self.budget:
            self.budget.close()

    def _serve(self, ask: work.Work) -> work.Work:
        budget, vector = self.budget, ask.arrays.get("vector")
        match ask:
            case work.SecureSum(name=name) if name in self._wanted and vector is not None:
                self._wanted.remove(name)
                self._values[name] = vector
            case work.Plans() if self._budget_for and not self._has_planned:
                self.budget, self._has_planned = self._budget_for(ask.patients), True
                return work.Planned(plan=self.budget.plan)
            case work.Noise(kind=kind) if budget and vector is not None:
                noised = budget.noised(kind, vector)
                if kind == "gradients" and not budget.paid[kind]:
                    self._file.update(owes_noise=0)
                return work.Noised(granted=True, arrays={"vector": noised})
            case work.Noise(kind=kind) if budget:
                # Moments are charged when they are asked for, once in a round that is paid for.
                if kind == "moments" and self._paid_round > budget.last_charged(kind):
                    budget.charge(kind, self._paid_round)
                return work.Noised(granted=budget.paid[kind] > 0)
            case work.Warns():
                count = None if self._budget_for else ask.count
                self._journal.record(DataWarning(code=ask.caveat, count=count))
            case work.Stands(standing=standing):
                # Under DP the finding has no noise, so it must change nothing that leaves.
                if not self._budget_for and standing != self._file.record.standing:
                    self._stand(standing)
            case _:
                raise _misbehaved(f"asked for a {type(ask).__name__} that is not allowed now")
        return work.Work()

    def _stand(self, standing: Standing) -> None:
        record = self._file.record
        round_ = record.state.turn.round if record.standing == "sound" else record.stood_aside
        self._journal.record(LabelsChecked(round=round_, standing=standing))
        self._file.update(standing=standing, stood_aside=round_)


def checked(scores: Scores, config: Study) -> Scores:
    """Refuse scores under any name that the study itself does not hold."""
    metrics = Counter(each.factory.partition(":")[2] for each in config.training.metrics)
    extra = {name + f"_{n}" * (n > 1) for name in metrics for n in range(1, metrics[name] + 1)}
    classes = {*scores.dice_by_class, *scores.auc_by_class}
    if classes - {*config.classes, *(config.regions or ())} or scores.extra.keys() - extra:
        raise _misbehaved("gave a score under a name that the study does not have")
    return scores


def _misbehaved(what: str) -> Refusal:
    return Refusal("failed", f"The job {what}. Nothing of that has left the site.")
