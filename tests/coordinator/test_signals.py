"""Ctrl-C and SIGTERM in the middle of a simulation's DP training."""

import signal

import pytest

from secure_fl.storage.run_state import read_run_state
from tests.federation.harness import QuickLearner, Rig
from tests.studies import tiny_study


@pytest.mark.parametrize(
    ("numbers", "stored"),
    [([signal.SIGINT], 1), ([signal.SIGTERM], 1), ([signal.SIGTERM, signal.SIGINT], 0)],
)
def test_first_signal_stores_the_round_and_a_second_stops_at_once(
    tmp_path, request, numbers, stored
):
    usual, pending = signal.signal(signal.SIGINT, signal.default_int_handler), list(numbers)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    class Interrupted(QuickLearner):
        def train(self, *arguments, **options):
            while pending:
                signal.raise_signal(pending.pop(0))
            return super().train(*arguments, **options)

    dp = {"epsilon": 8, "steps": 1, "method": "separate"}
    config, rig = tiny_study(dp=dp), Rig(tmp_path, learners=Interrupted)
    with pytest.raises(KeyboardInterrupt):
        rig.simulate(config)
    assert read_run_state(tmp_path).completed == stored
    assert "Stopping once this round is stored" in rig.notices
    summary = Rig(tmp_path).simulate(config, resume=True)
    assert sum(site.lost_rounds for site in summary.sites.values()) == 1 - stored
