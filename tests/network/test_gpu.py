"""What the consoles of `join` and `coordinate` say of a GPU. The GPU is a mock."""

from secure_fl.training.learner import Learner
from tests.network.kit import Deployment
from tests.studies import tiny_study


def test_both_consoles_hear_of_an_unusable_gpu_and_only_the_site_of_its_cause(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("secure_fl.jobs.device.gpu_fault", lambda: "its driver is version 470")
    deployment = Deployment(stack, tiny_study(1, rounds=1), tmp_path / "deployed")
    deployment.start().result()
    for party in ("site-a", "coordinator"):
        assert "site-a trains on the CPU, although" in deployment.notices(party)
    assert "version 470" in (deployment.home("site-a") / "site.log").read_text()
    assert "version 470" not in deployment.notices("coordinator")


def test_join_replaces_its_job_after_a_cuda_fault_and_finishes(stack, tmp_path, monkeypatch):
    learners, train = [], Learner.train

    def struck(self, round_):
        learners.append(self)
        if self is learners[0]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return train(self, round_)

    monkeypatch.setattr(Learner, "train", struck)
    deployment = Deployment(stack, tiny_study(1, rounds=1), tmp_path / "deployed")
    assert deployment.start().result().rounds_completed == 1
    assert "site-a met a fault on its GPU" in deployment.notices("site-a")
