"""`secure-fl self-test`, on the CPU and on a pretend GPU. Nothing here runs on a real one."""

import getpass
import platform
import tempfile
from types import SimpleNamespace

import pytest
import torch

from secure_fl.cli.main import main
from secure_fl.config.model import BACKBONES
from secure_fl.lab.self_test import checks, report
from secure_fl.models import hub
from secure_fl.training.trainer import Trainer
from tests.pretend_gpu import pretend_gpu

GPU = SimpleNamespace(name="Pretend T4", total_memory=16e9, major=7, minor=5)


@pytest.fixture
def self_test(capsys):
    def run(*names):
        code = main(["self-test", "--only", *names])
        return code, " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: GPU)
    with pretend_gpu(bfloat16=False):
        yield


def failing(monkeypatch, error):
    def fit(*_):
        raise error

    monkeypatch.setattr(Trainer, "fit", fit)


def test_every_backbone_has_a_check():
    trainings = (each.run for each in checks.CHECKS.values() if hasattr(each.run, "args"))
    models = (each.args[0] for each in trainings if isinstance(each.args[0], dict))
    assert {model["backbone"] for model in models} == set(BACKBONES)


def test_on_a_gpu_a_model_is_compared_with_the_cpu_and_a_resume_with_a_whole_run(self_test, gpu):
    code, said = self_test("dp-separate", "resume")
    assert code == 0, said
    for words in ("Pretend T4, 16 GB", "the CPU's", "equal an unbroken run's", "2 of 2"):
        assert words in said


def test_a_failure_gives_its_cause_and_place_and_names_nothing_here(self_test, monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "ward7.clinic.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "jsmith")
    names = f"{tempfile.gettempdir()}/x.so C:\\scans 10.1.2.3 JSmith ward7.clinic.example"
    failing(monkeypatch, RuntimeError(f"no kernel in {names}"))
    code, said = self_test("segresnet")
    assert code == 1
    assert "no kernel in <path> <path> <address> <name> <name> (at test_self_test.py:" in said
    assert "/" not in said


def test_a_study_that_finishes_without_learning_fails(self_test, monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_: 1.0)
    code, said = self_test("segresnet")
    assert (code, "segresnet FAILED" in said) == (1, True)


def test_a_gpu_that_computes_other_values_fails():
    with pytest.raises(checks.RunError, match="differ"):
        checks._compare(torch.tensor([1.0, 0.1]), torch.tensor([1.0, 0.0]), "the CPU's")


def test_after_a_gpu_fault_no_other_check_is_blamed(self_test, gpu, monkeypatch):
    failing(monkeypatch, RuntimeError("CUDA error: an illegal memory access was encountered"))
    code, said = self_test("segresnet", "resume")
    assert (code, "resume not run the GPU has had a fault" in said) == (1, True)


def test_a_check_without_weights_or_time_does_not_count_as_passed(self_test, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hub, "INSTALLED", tmp_path)
    with hub.without_downloads():
        code, said = self_test("sam")
    assert (code, "sam not run could not fetch facebook/sam-vit-base" in said) == (1, True)
    monkeypatch.setattr(report, "LAST_START_SECONDS", -1)
    code, said = self_test("unet")
    assert (code, "unet not run time is up" in said) == (1, True)
    assert self_test("vgg") == (2, "")
