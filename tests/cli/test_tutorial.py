import json
import re
import shlex
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image

from secure_fl.cli.main import build_parser, main

PAGE = Path(__file__).resolve().parents[2] / "docs" / "tutorial.md"
DATA, BETWEEN_HOSPITALS, ON_ONE_MACHINE = PAGE.read_text(encoding="utf-8").split("\n## ")[1:]


def test_the_tutorials_study_can_be_proposed_and_its_commands_are_valid(tmp_path, monkeypatch):
    """tests/network/test_serve.py takes these steps to a model."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```(sh|yaml)\n(.*?)```", BETWEEN_HOSPITALS, re.DOTALL)
    (study,) = (textwrap.dedent(code) for language, code in blocks if language == "yaml")
    Path("study.yaml").write_text(study)
    commands = [shlex.split(code)[1:] for language, code in blocks if language == "sh"]
    parsed = [build_parser().parse_args(command) for command in commands]
    steps = ["invite", "coordinate", "enrol", "serve", "approve", "status"]
    assert [command[0] for command in commands] == steps
    assert main(commands[0]) == 0
    assert Path(parsed[2].invitation).read_text().strip().endswith(parsed[1].listen)


def test_the_tutorial_leads_from_folders_to_a_prediction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SECURE_FL_HOME", str(tmp_path / "home"))
    page, names, commands = DATA + ON_ONE_MACHINE, {}, []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        program, *arguments = shlex.split(code)
        assert (program, main(arguments)) == ("secure-fl", 0), code
        commands.append(arguments[0])

    assert commands == ["init", "check", "simulate", "predict"]
    assert Path("sheets/north/contact-sheet.png").is_file()
    for promised in re.findall(r"^\| `(.*?)`", page, re.MULTILINE):
        assert Path("runs/first", promised).exists()
    mask = np.asarray(Image.open("predictions/scan.png"))
    assert np.array_equal(mask, names["mask"])
    assert np.asarray(Image.open("new/scan.png"))[mask == 1].mean() > 140

    # Each site's Dice, from `predict`'s files alone.
    for site, reported in json.loads(Path("runs/first/summary.json").read_text())["sites"].items():
        folder, data = Path("runs/first/sites", site), Path("hospitals", site)
        assert main(["predict", str(folder / "model"), str(data / "images"), "--out", site]) == 0
        scores = []
        for patient in json.loads((folder / "evaluation.json").read_text())["patients"]:
            name = Path(*patient["images"]).name
            ours, truth = (
                np.asarray(Image.open(f / name)) > 0 for f in (Path(site), data / "labels")
            )
            scores.append(2 * (ours & truth).sum() / (ours.sum() + truth.sum()))
        assert abs(np.mean(scores) - reported["dice"]) < 0.005
        assert reported["dice"] > 0.8
