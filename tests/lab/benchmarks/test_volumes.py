import os
from unittest import mock

from secure_fl.cli.main import main
from secure_fl.lab.benchmarks import volumes
from secure_fl.lab.benchmarks.volumes_worker import MEASUREMENTS


def here(name, cache, *arguments):
    with mock.patch.dict(os.environ, SECURE_FL_CACHE=str(cache)):
        return MEASUREMENTS[name](*arguments)


def test_loading_is_measured_cold_warm_and_through_monai(monkeypatch):
    monkeypatch.setattr(volumes, "SETTLED_SECONDS", 0)
    monkeypatch.setattr("secure_fl.lab.benchmarks.ct.PATCH", 8)
    found = volumes.bench_loading(10, 3, (24, 24, 16), here)
    assert found["second_start_seconds"] < found["first_start_seconds"]
    assert found["monai_seconds_a_volume"] > 0
    assert found["cache_bytes_a_volume"] > 3 * 12 * 12 * 21


def test_the_measured_prediction_is_the_right_one(monkeypatch):
    monkeypatch.setattr("secure_fl.lab.benchmarks.ct.PATCH", 16)
    found = volumes.bench_inference([2, 12], (40, 32, 24), here)
    assert [own["dice"] for own in found.values()] == [1, 1]


def test_too_few_volumes_or_classes_are_refused(capsys):
    assert main(["bench", "loading", "--volumes", "3"]) == 2
    assert main(["bench", "inference", "--classes", "1"]) == 2
    assert "--classes: give numbers from 2" in capsys.readouterr().err
