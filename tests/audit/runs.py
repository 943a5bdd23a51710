"""A few runs, each made once for the tests of audits and of pages. A test may spoil its copy."""

import shutil
from functools import cache
from types import SimpleNamespace

import pytest

from secure_fl.simulation.simulate import simulate
from secure_fl.storage.run_state import read_run_state
from tests.audit.kit import PATIENT, private_study
from tests.federation.harness import DriverKilled, Rig, make_homes, write_images
from tests.studies import tiny_study


@cache
def _private(base):
    out = base / "private"
    simulate(private_study(), out)
    return out


@pytest.fixture
def private(tmp_path_factory, tmp_path):
    """A simulation under DP in which nothing went wrong."""
    return shutil.copytree(_private(tmp_path_factory.getbasetemp()), tmp_path / "private")


@cache
def _rough(base):
    def meddle(exchange):
        if exchange.at("merge", 1, "site-a"):
            message = bytearray(exchange.parcels[0][0])
            middle = len(message) // 2
            message[middle : middle + 32] = bytes(32)
            exchange.parcels[0] = (bytes(message),)
        if exchange.at("contribute", 2, "site-e"):
            return "freezes"
        return "kills_driver" if exchange.at("contribute", 3, "site-b") else None

    out, faults = (
        base / "rough",
        {1: {"fault": {"kind": "nan", "start_round": 4}}},
    )
    config = tiny_study(7, rounds=4, merge="fca_binary", fca={"warmup_rounds": 3}, at=faults)
    with pytest.raises(DriverKilled):
        Rig(out, meddle).simulate(config)
    amended = config.model_copy(update={"sites": config.sites[:2] + config.sites[3:]})
    Rig(out).simulate(amended, resume=True)
    return out


@pytest.fixture
def rough(tmp_path_factory, tmp_path):
    """A sum altered on its way, a late site, a killed driver, an amendment and a rollback."""
    return shutil.copytree(_rough(tmp_path_factory.getbasetemp()), tmp_path / "rough")


@cache
def _real(base):
    root, scans = base / "real", base / "scans"
    scans.mkdir()
    names = [[f"{PATIENT}-{site}-{n}" for n in range(12)] for site in range(3)]
    data = {i: {"data": write_images(scans / f"{PATIENT}-{i}", names[i])} for i in range(3)}
    config = tiny_study(dp={"epsilon": 4, "steps": 1}, at=data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECURE_FL_HOME", str(root / "homes"))
        make_homes(config, require_dp=True, epsilon_cap=7)
        for name in ("first", "second"):
            Rig(root / name, learners=None).run(config)
    return root


@pytest.fixture
def real(tmp_path_factory, tmp_path):
    """Three real sites that share no metrics, after two runs that spent most of their cap."""
    root = shutil.copytree(_real(tmp_path_factory.getbasetemp()), tmp_path / "real")

    def at(site, run="first"):
        run_id = read_run_state(root / run).run
        return root / "homes" / site / "runs" / run_id

    return SimpleNamespace(first=root / "first", second=root / "second", at=at)
