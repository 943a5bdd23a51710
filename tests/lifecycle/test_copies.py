"""What stays on a site's disks under the default settings: of its images, and of its models."""

import gc
import os
import shutil
import tempfile
from unittest.mock import Mock

import numpy as np
import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file

from secure_fl.cli.main import main
from secure_fl.data.prepare import case_reader, scratch
from secure_fl.errors import RunError, SecureFLError
from secure_fl.files.cache_claims import RUN_SECONDS, TAG, run_cache
from secure_fl.jobs.stored_update import read_update
from tests.data.files import paired
from tests.federation.harness import (
    DriverKilled,
    LocalJob,
    Rig,
    entries,
    make_homes,
    once,
    run_folder,
)
from tests.studies import tiny_study


class Machine:
    """Three sites' originals, and a search of everything else in the test's folder."""

    def __init__(self, root):
        self.root, self.originals, self.out = root, root / "originals", root / "out"
        self.at = {
            i: {"data": str(paired(self.originals / f"s{i}", 6, (16, 16), first=6 * i))}
            for i in range(3)
        }
        self._rows = set()
        for path in self.originals.glob("*/images/*"):
            row = np.asarray(Image.open(path))[8]
            forms = (row, row.astype(np.uint16) * 257, row.astype(np.float32) / 255)
            self._rows |= {form.tobytes() for form in forms}

    def study(self, **settings):
        return tiny_study(at=self.at, **settings)

    def others(self):
        files = (path for path in self.root.rglob("*") if path.is_file())
        return [path for path in files if self.originals not in path.parents]

    def copies(self):
        return [p for p in self.others() if any(map(p.read_bytes().__contains__, self._rows))]

    def interrupt(self, config, real=False, round_=2, resume=False):
        rig = Rig(self.out, once("kills_driver", "contribute", round_))
        with pytest.raises(DriverKilled):
            (rig.run if real else rig.simulate)(config, resume)
        del rig
        gc.collect()  # As the end of its process would.

    def is_clean(self):
        names = {path.name for path in run_cache().glob("*")}
        return not self.copies() and names <= {TAG, ".lock", ".used"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scratch, "MEMORY_BYTES", 0)
    return Machine(tmp_path)


@pytest.fixture
def reads(monkeypatch):
    monkeypatch.setattr(case_reader, "read_image", spy := Mock(wraps=case_reader.read_image))
    return spy


@pytest.mark.parametrize("real", [False, True])
def test_a_restart_skips_the_preparation_and_the_end_leaves_no_pixel(machine, reads, real):
    config = machine.study()
    if real:
        make_homes(config)
    machine.interrupt(config, real)
    assert [path.parent for path in machine.copies()] == [run_cache()] * 18
    main(["status", "nobody"])
    rig = Rig(machine.out, learners=None)
    (rig.run if real else rig.simulate)(config, resume=True)
    assert reads.call_count == 18
    assert machine.is_clean()
    pictures = {path.name for path in machine.others() if path.suffix == ".png"}
    assert pictures == {"examples.png", "units.png"}


def test_no_command_but_a_run_ever_gives_a_copy_a_name(machine, monkeypatch):
    config = machine.study(global_model=True)
    Rig(machine.out, learners=None).simulate(config)
    assert machine.is_clean()
    settings = config.model_dump(mode="json", exclude_unset=True)
    (machine.root / "study.yaml").write_text(yaml.safe_dump(settings))
    read, data, seen = case_reader.CaseReader.read, machine.at[0]["data"], []

    def look_and_read(*arguments):
        # What a kill at this moment would leave.
        seen.append(len(seen) % 5 != 4 or machine.is_clean())
        return read(*arguments)

    monkeypatch.setattr(case_reader.CaseReader, "read", look_and_read)
    for command in (
        "check study.yaml",
        f"evaluate out/sites/site-a/model {data} --out scores",
        "audit out --no-leakage",
        "compare study.yaml --methods alone --seeds 1 --out compared",
    ):
        seen.clear()
        assert main(command.split()) == 0
        assert len(seen) >= 6
        assert all(seen)
        assert machine.is_clean()


def test_finish_removes_a_sites_copies_and_a_finished_site_makes_none(machine, monkeypatch):
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: LocalJob())
    make_homes(config := machine.study(rounds=3))
    machine.interrupt(config, real=True)
    for _ in range(2):
        assert main(["finish", str(run_folder("site-a"))]) == 0
        assert len(machine.copies()) == 12


@pytest.mark.parametrize("how", ["deleted", "idle", "cleared", "turned off", "no originals"])
def test_an_abandoned_runs_copies_go_at_the_next_command(machine, monkeypatch, how):
    machine.interrupt(machine.study())
    assert machine.copies()
    if how in ("deleted", "no originals"):
        shutil.rmtree(machine.out if how == "deleted" else machine.originals)
    elif how == "turned off":
        monkeypatch.setenv("SECURE_FL_CACHE_GB", "0")
    for path in run_cache().iterdir() if how == "idle" else ():
        os.utime(path, (path.stat().st_mtime - RUN_SECONDS - 1,) * 2)
    main(["clear", "--cache"] if how == "cleared" else ["status", "nobody"])
    assert machine.is_clean()


def test_a_run_that_is_refused_for_its_data_keeps_no_copy(machine):
    for path in machine.originals.glob("*/images"):
        min(path.iterdir()).write_bytes(b"no picture")
    with pytest.raises(SecureFLError):
        Rig(machine.out).simulate(machine.study())
    assert machine.is_clean()


def test_the_cache_of_an_earlier_release_goes_at_the_first_command(machine):
    run_cache().mkdir(parents=True)
    for name in (TAG, "a" * 64, f"{'b' * 64}x1.partial"):
        (run_cache() / name).write_text("c0.png")
    main(["status", "nobody"])
    assert machine.is_clean()


def test_damage_to_the_cache_changes_no_model(machine):
    def zero(exchange):
        for path in machine.copies() if exchange.at("contribute", 2, "site-a") else ():
            with path.open("r+b") as file:
                file.seek(-400, os.SEEK_END)
                file.write(bytes(392))

    whole = Rig(machine.root / "whole").simulate(machine.study())
    damaged = Rig(machine.out, zero).simulate(machine.study())
    assert [s.metrics for s in damaged.sites.values()] == [s.metrics for s in whole.sites.values()]


def test_a_finished_run_keeps_one_state_and_the_upload_that_a_mate_may_ask_for(tmp_path):
    rig = Rig(tmp_path, once("kills_driver", "merge", 2, "site-c"))
    with pytest.raises(DriverKilled):
        rig.simulate(tiny_study())
    folder = rig.site("site-a")
    sent = read_update(folder)[0].trained.update.weights
    Rig(tmp_path).simulate(tiny_study(), resume=True)
    assert load_file(folder / "update.safetensors").keys() == {"(update)", "(moments)"}
    assert np.array_equal(read_update(folder)[0].trained.update.weights, sent)
    (checkpoint,) = (folder / "checkpoints").iterdir()
    checkpoint.unlink()
    with pytest.raises(RunError, match="lacks"):
        Rig(tmp_path).simulate(tiny_study(rounds=3), resume=True)


def test_a_site_that_has_exported_still_gives_its_upload_to_mates_who_lack_the_sum(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("secure_fl.site.finish.child_job", lambda config: LocalJob())
    rig = Rig(tmp_path, once("kills_driver", "merge", 2, "site-a"))
    with pytest.raises(DriverKilled):
        rig.simulate(tiny_study())
    assert main(["finish", str(rig.site("site-a"))]) == 0
    assert not read_update(rig.site("site-a"))[1].arrays
    Rig(tmp_path).simulate(tiny_study(), resume=True)
    assert entries(rig.site("site-c"), "merged")[-1]["accepted"]


def exported(folder):
    names = ("model/**/*", "global/**/*", "evaluation*.json")
    files = [path for name in names for path in folder.glob(name) if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_more_rounds_keep_every_earlier_model_with_its_card_and_scores(machine, monkeypatch):
    rig, ends = Rig(machine.out, learners=None), {}
    folder = rig.site("site-a")
    for rounds in (1, 2, 4):
        config = machine.study(rounds=rounds, global_model=True)
        if rounds == 4:
            machine.interrupt(config, round_=4, resume=True)
            assert exported(folder) == ends[2]
            with monkeypatch.context() as patch, pytest.raises(RunError):
                patch.setattr("secure_fl.jobs.finish.draw_examples", Mock(side_effect=ValueError))
                rig.simulate(config, resume=True)
        rig.simulate(config, resume=rounds > 1)
        ends[rounds] = exported(folder)
    assert {path.parts[0] for path in ends[4]} == {
        "model",
        "global",
        "evaluation.json",
        "evaluation-global.json",
    }
    assert ends[1] != ends[2] != ends[4]
    kept = {path.name: exported(path) for path in folder.glob("round-*")}
    assert kept == {"round-1": ends[1], "round-2": ends[2]}
    assert machine.is_clean()
