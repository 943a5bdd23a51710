import io
import os
import shutil
import stat
from itertools import count
from unittest.mock import Mock

import pytest
import torch
import yaml
from torch import nn

import secure_fl
from secure_fl.cli.main import main
from secure_fl.jobs import trial_step
from tests.data.files import manifest, paired, save, scene, study
from tests.studies import TINY_UNET


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "home"))

    def check(sites, *options):
        settings = {"classes": ["background", "organ"], "image_size": [16, 16], "model": TINY_UNET}
        entries = [{"name": name, "data": str(data)} for name, data in sites.items()]
        path = tmp_path / "study.yaml"
        path.write_text(
            yaml.safe_dump(settings | {"sites": entries, "allow_peer_visibility": True})
        )
        return main(["check", str(path), *options]), capsys.readouterr().out

    return check


def test_every_problem_at_every_site_and_in_the_model_is_named_in_one_pass(check, tmp_path):
    folder = paired(tmp_path / "a", 9)
    rows = [(n, f"p{n}", ("train", "val", "test")[n % 3]) for n in range(8)] + [(8, "P0", "test")]
    shutil.copy(folder / "images/c1.png", folder / "images/c2.png")
    (folder / "images/c3.png").write_bytes((folder / "images/c3.png").read_bytes()[:90])
    (folder / "labels/c3.png").unlink()
    save(folder / "labels/c4.png", 77 * scene(4)[1])
    sites = {"a": manifest(folder, rows), "b": tmp_path / "absent"}
    code, out = check(sites, "--set", "model.frozen=nothing.*")
    assert code == 2
    assert out.count("PROBLEM") == 7
    for expected in (
        "patient 'p0' is in train (images/c0.png) and test (images/c8.png)",
        "images/c2.png: is a duplicate of images/c1.png",
        "images/c3.png: is damaged or cut short",
        "labels/c3.png does not exist",
        "1 mask holds the values {0, 77} (c4.png)",
        "absent: does not exist",
        "nothing.*",
    ):
        assert expected in out


def test_clean_data_gets_a_summary_and_a_private_contact_sheet_and_no_split_is_kept(
    check, tmp_path
):
    code, out = check({"a": paired(tmp_path / "a", 30)})
    assert code == 0
    assert "21 train, 5 val, 4 test" in out
    assert "12 x 16 pixels" in out
    assert "estimate  a: " in out
    (sheet,) = (tmp_path / "home/a").iterdir()
    assert (sheet.name, stat.S_IMODE(sheet.stat().st_mode)) == ("contact-sheet.png", 0o600)


def test_a_round_is_estimated_from_the_timed_step_and_each_sites_own_size(monkeypatch):
    monkeypatch.setattr(trial_step, "time", Mock(perf_counter=count(step=3).__next__))
    sites = [
        {"name": "few", "data": "phantom:0:6"},
        {"name": "many", "data": "phantom:1:20"},
        {
            "name": "private",
            "data": "phantom:2:20",
            "dp": {"epsilon": 8, "sample_rate": 0.5, "steps": 5},
        },
    ]
    settings = {"sites": sites, "rounds": 1, "training": {"epochs": 2, "batch_size": 2}}
    few, many, private = secure_fl.check(study(".", **settings)).estimates.values()
    assert (few.steps, many.steps, private.steps) == (4, 14, 5)
    # Three validations of two batches, each a third of a step; under DP, 7 patients a step.
    assert (many.seconds, private.seconds) == pytest.approx((3 * (14 + 2), 3 * 5 * 3.5))
    assert many.cache_disk > 3 * few.cache_disk > 0
    assert many.memory > many.run_disk == few.run_disk > 0
    assert str(many).startswith("48 s a round (14 steps on cpu); ")


def test_one_site_can_be_checked_where_only_its_data_is(check, tmp_path):
    sites = {"a": paired(tmp_path / "a"), "b": tmp_path / "absent"}
    assert check(sites, "--site", "a", "--data-only", "--out", str(tmp_path / "sheets"))[0] == 0
    assert (tmp_path / "sheets/a/contact-sheet.png").is_file()
    assert not (tmp_path / "home").exists()
    assert check(sites, "--site", "c")[0] == 2


def test_sites_that_hold_the_same_images_get_a_warning(check, tmp_path):
    sites = {"a": paired(tmp_path / "a"), "b": paired(tmp_path / "b", first=4)}
    assert "a and b share 2 image(s)" in check(sites, "--data-only")[1]


def test_what_dp_would_refuse_is_found_without_charging_a_ledger(check, tmp_path):
    code, out = check({"a": paired(tmp_path / "a")}, "--set", "dp={epsilon: 8}", "rounds=1")
    assert (code, out.count("PROBLEM")) == (2, 1)
    assert "each_image_is_a_patient" in out
    assert [path.name for path in (tmp_path / "home/a").iterdir()] == ["contact-sheet.png"]
    dp = "dp={epsilon: 8, delta: 0.3, each_image_is_a_patient: true}"
    assert "dp.delta" in check({"a": tmp_path / "a"}, "--data-only", "--set", dp)[1]


def test_a_file_whose_name_is_not_text_is_read_and_reported(check, tmp_path):
    folder, name = paired(tmp_path / "a"), os.fsdecode(b"m\xfcller.png")
    for kind in ("images", "labels"):
        (folder / kind / "c0.png").rename(folder / kind / name)
    assert check({"a": folder}, "--data-only")[0] == 0
    (folder / "labels" / name).unlink()
    assert "ller.png: has no mask" in check({"a": folder}, "--data-only")[1]


def test_a_name_that_the_terminal_cannot_show_is_escaped(check, tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    code, _ = check({"a": tmp_path / "Zoë"}, "--data-only")
    assert code == 2
    assert rb"Zo\xeb" in terminal.buffer.getvalue()


class Fussy(nn.Conv2d):
    """Works on the one or two images of a forward trial, and fails on a full training batch."""

    def __init__(self, in_channels, out_channels, failure):
        super().__init__(in_channels, out_channels, 1)
        self.failure = failure

    def forward(self, images):
        if self.training and torch.is_grad_enabled() and len(images) == 7:
            if self.failure == "memory":
                torch.empty(2**48, dtype=torch.uint8)
            if self.failure == "nan":
                return super().forward(images) * torch.nan
            raise KeyError("seven")
        return super().forward(images)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("memory", "7 image(s) runs out of memory"), ("nan", "gives NaN"), ("other", "KeyError")],
)
def test_a_failure_in_a_full_training_step_is_foreseen(check, failure, message):
    model = f"model={{backbone: '{__name__}:Fussy', arguments: {{failure: {failure}}}}}"
    assert check({"a": "phantom:0:3"}, "--set", model, "training.batch_size=6")[0] == 0
    code, out = check({"a": "phantom:0:3"}, "--set", model, "training.batch_size=7")
    assert (code, message in out) == (2, True)


def test_the_step_is_taken_on_the_studys_device(check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, out = check({"a": "phantom:0:3"}, "--set", "resources.device=cuda")
    assert (code, "no `cuda` device" in out) == (2, True)
