import numpy as np
import pytest

from secure_fl.training import peers_view
from secure_fl.training.peers_view import FOLDER, PeersView, step_seen
from secure_fl.update import Source, Update
from tests.studies import tiny_study

EVERY = slice(None)


def seen(config, start, upload, mates=(), sent=EVERY):
    sources = [Source(0, len(mates), Update(np.mean(mates, 0), np.zeros(0)))] if len(mates) else []
    return step_seen(config, "site-a", np.float32(start), np.float32(upload), sent, sources)


@pytest.mark.parametrize("sites", [2, 3, 6])
def test_the_step_is_as_well_hidden_as_in_the_sum_that_a_mate_reads(sites):
    start, *steps = np.random.default_rng(0).normal(size=(1 + sites, 20_000))
    own, *mates = start + steps
    hiding = seen(
        tiny_study(sites, cohort_size=sites, allow_peer_visibility=True), start, own, mates
    )
    assert np.var(hiding - steps[0]) == pytest.approx(sites - 2, rel=0.05, abs=1e-9)


def test_only_what_a_peer_received_is_recorded():
    alone = tiny_study(cohort_size=1, allow_peer_visibility=True)
    assert seen(alone, [1, 1], [3, 6]).tolist() == [2, 5]
    assert seen(alone, [1, 1, 1], [3, 6], sent=np.array([True, False, True])).tolist() == [2, 0, 5]
    assert seen(tiny_study(), [1], [3]) is None
    assert seen(tiny_study(merge="none"), [1], [3], [[1], [1]]) is None


@pytest.mark.parametrize(("weights", "starts"), [(10, [1, 9, 17, 25, 33]), (100_000, [1, 33])])
def test_the_record_stays_bounded_and_spans_the_run(tmp_path, monkeypatch, weights, starts):
    monkeypatch.setattr(peers_view, "_BYTES_FOR_STARTS", 2 * 10 * 8)
    monkeypatch.setattr(peers_view, "_MOST_STEPS", 20)
    view, values = PeersView(tmp_path), np.ones(weights, np.float32)
    # A crash before the checkpoint repeats a round.
    for round_ in (*range(1, 34), *range(33, 41)):
        view.add(round_, round_ * values, 1e9 * values[:5])
    assert (view.starts.rounds(), view.steps.rounds()) == (starts, list(range(1, 41, 2)))
    assert len(list((tmp_path / FOLDER).iterdir())) == len(starts) + 20
    assert (view.starts.read(33) == 33).all()
    assert np.isfinite(view.steps.read(39)).all()
