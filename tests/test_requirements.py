"""The ranges in pyproject.toml, which are all that a plain `pip install` goes by."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent


def ranges(lines):
    return {each.name.lower(): each.specifier for each in map(Requirement, lines)}


NEEDED = ranges(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_every_range_admits_the_version_that_is_tested():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = ranges(line for line in lines if line and not line.startswith("#"))
    tested = {name: next(iter(pins[name])).version for name in NEEDED.keys() & pins.keys()}
    assert "torch" in tested
    assert not [name for name, version in tested.items() if version not in NEEDED[name]]


@pytest.mark.parametrize("version", ["2.8.0", "2.9.1", "2.16.0", "2.17.0", "3.0.0"])
def test_no_torch_is_admitted_that_runs_a_checkpoints_code_or_breaks_monai(version):
    assert version not in NEEDED["torch"]
