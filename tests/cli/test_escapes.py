"""A name that holds terminal escapes stays text in all that is printed or written."""

import re

import yaml

from secure_fl.cli.main import main
from secure_fl.config.load import load_config
from secure_fl.federation.site_log import note
from tests.data.files import save, scene
from tests.export.test_export import trained
from tests.studies import TINY_UNET

NAME = "a\x1b[2Jb\x9b1m\u202e\x07"
ACTING = re.compile("[\x07\x1b\x9b\u202e]")


def test_no_command_passes_an_escape_on(tmp_path, capsys, caplog):
    data, study, out = tmp_path / "data", tmp_path / "study.yaml", tmp_path / "out"
    for number in range(8):
        save(data / (NAME, "plain")[number % 2] / f"{NAME}{number}.png", scene(number)[0])
    (data / "plain" / f"{NAME}.xyz").touch()
    assert main(["init", str(data), "--out", str(study), "--task", "classification"]) == 0
    written = study.read_text()
    settings = yaml.safe_load(written)
    assert NAME in settings["classes"]
    study.write_text(yaml.safe_dump(settings | {"model": TINY_UNET, "cohort_size": 1}))
    assert main(["check", str(study), "--data-only"]) == 0
    trained(load_config(study), tmp_path, 0)
    assert main(["evaluate", str(tmp_path / "model"), str(data), "--out", str(out)]) == 0
    (data / "plain" / f"{NAME}.png").touch()
    assert main(["predict", str(tmp_path / "model"), str(data), "--out", str(out)]) == 2
    assert main(["check", str(study), "--data-only"]) == 2
    note(tmp_path, NAME)
    files = (
        "model/README.md",
        "model/model.json",
        "out/predictions.csv",
        "out/evaluation.json",
        "site.log",
    )
    shown = [(tmp_path / name).read_text() for name in files]
    for text in (written, *capsys.readouterr(), "".join(caplog.messages), *shown):
        assert not ACTING.search(text) and re.search(r"a\\+(x|u00)1b", text)
