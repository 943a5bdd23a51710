"""The user's own model through a real, encrypted study."""

import pytest
import torch

from secure_fl.simulation.hosts import simulated_host
from secure_fl.simulation.in_process import InProcess
from secure_fl.simulation.simulate import simulate
from secure_fl.training.learner import Learner
from tests.federation.harness import LocalJob
from tests.studies import tiny_study


def trained(config, out):
    learners = []

    def make(*arguments, **settings):
        learners.append(Learner(*arguments, **settings))
        return learners[-1]

    summary = simulate(
        config, out, engine=lambda: InProcess(simulated_host(out, lambda _: LocalJob(make)))
    )
    return summary, [learner.network.module for learner in learners]


def test_batch_norm_buffers_and_local_parameters_stay_at_their_site(tmp_path):
    model = {"backbone": "tests.models.own:with_batch_norm", "frozen": "stem", "local": "last"}
    config = tiny_study(model=model, merge="average", screening="none")

    summary, (first, second, _) = trained(config, tmp_path)

    shared = [*first.body.parameters(), *first.norm.parameters()]
    assert summary.sites["site-a"].shared_parameters == sum(p.numel() for p in shared)
    torch.testing.assert_close(first.norm.weight, second.norm.weight, atol=1e-4, rtol=0)
    assert (first.last.weight - second.last.weight).abs().max() > 1e-4
    assert (first.norm.running_mean - second.norm.running_mean).abs().max() > 1e-4
    assert (first.norm.running_var > 0).all()
    counter = first.norm.num_batches_tracked
    assert (counter.dtype, counter.item()) == (torch.int64, config.rounds * config.training.steps)


@pytest.mark.parametrize("merge", ["fca_smooth", "fca_binary"])
def test_fca_and_screening_work_on_dense_layers_over_tokens(tmp_path, merge):
    settings = {"task": "classification", "merge": merge, "fca": {"warmup_rounds": 1}}
    config = tiny_study(model={"backbone": "tests.models.own:Tokens"}, **settings)

    summary, _ = trained(config, tmp_path)

    assert summary.rounds_completed == 2
    assert {site.status for site in summary.sites.values()} == {"finished"}
    assert "module.embed" in (tmp_path / "sites" / "site-a" / "units.json").read_text()
