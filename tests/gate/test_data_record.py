"""Data warnings reach the run, the model card and the journal, and name nobody there."""

import json

import pytest

import secure_fl
from secure_fl.caveat_sentences import SENTENCES
from secure_fl.cli.main import main
from secure_fl.federation.progress import RoundFinished
from tests.data.files import paired, save, scene
from tests.studies import TINY_UNET


def stop_after_round_1(event):
    if isinstance(event, RoundFinished):
        raise KeyboardInterrupt


def test_missing_ids_and_data_that_changes_before_a_resume_are_reported(tmp_path, capsys):
    data, out, path = paired(tmp_path / "data", 12), tmp_path / "run", tmp_path / "study.yaml"
    settings = {"classes": ["background", "organ"], "image_size": [16, 16], "model": TINY_UNET}
    settings |= {"rounds": 2, "training": {"steps": 1}, "engine": "in_process", "merge": "none"}
    path.write_text(json.dumps(settings | {"sites": [{"name": "a", "data": "data"}]}))
    with pytest.raises(KeyboardInterrupt):
        secure_fl.simulate(path, out=out, progress=stop_after_round_1)

    home = out / "sites/a"
    sides = json.loads((home / "split.json").read_text())["patients"]
    *removed, relabelled, renamed = [n[7:] for n, side in sides.items() if side == "train"][:5]
    for kind in ("images", "labels"):
        (data / kind / renamed).rename(data / kind / "new.png")
        for name in removed:
            (data / kind / name).unlink()
    save(data / "labels" / relabelled, 1 - scene()[1])
    assert main(["simulate", str(path), "--out", str(out), "--resume"]) == 0

    log = (home / "site.log").read_text()
    assert "3 image(s) were removed since this run last read its data (3 in train)" in log
    assert all(f"images/{name}" in log for name in (*removed, relabelled))
    lines = (home / "journal.jsonl").read_text()
    found = [
        line for line in map(json.loads, lines.splitlines()) if line["event"] == "data_warning"
    ]
    expected = [("no_patient_ids", None), ("images_removed", 3), ("images_changed", 1)]
    assert [(line["code"], line.get("count")) for line in found] == expected
    shown, card = capsys.readouterr().out, (home / "model/README.md").read_text()
    for text in (shown, card):
        assert all(SENTENCES[code] in " ".join(text.split()) for code, _ in expected)
    for text in (shown, card, lines, (out / "summary.json").read_text()):
        assert removed[0] not in text
    assert "never saw these patients" not in card
    assert main(["audit", str(out)]) == 0
    assert SENTENCES["images_removed"] in (out / "audit.json").read_text()
