import re

from scripts.configuration_reference import PAGE, render
from secure_fl.config.load import load_config


def test_the_reference_is_current():
    current = PAGE.read_text(encoding="utf-8") == render()
    assert current, "run `python scripts/configuration_reference.py`"


def test_the_examples_in_the_reference_load(tmp_path):
    page = render()
    (tmp_path / "study.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    overrides = re.findall(r"'([^']+)'|(\S+)", re.search(r"^    --set (.*)", page, re.MULTILINE)[1])
    config = load_config(tmp_path / "study.yaml", ["".join(parts) for parts in overrides])
    assert (config.dp, config.sites[0].fault.kind) == (None, "sign_flip")
