import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from secure_fl.config.load import load_config
from secure_fl.errors import ConfigError
from tests.studies import tiny_study

CLEAN = """\
task: segmentation
classes: [background, lung]
image_size: [96, 96]
sites:
  - {name: a, data: data/m\u00fcller.csv, part: 1/3}
  - name: b
    data: /scans/b
rounds: 15
allow_peer_visibility: true
dp:
  epsilon: 8
  delta: 1.0e-5
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("study").resolve()


@pytest.fixture(scope="module")
def load(folder):
    def load(content=CLEAN, *overrides):
        path = folder / "study.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


def refusal(load, *arguments):
    with pytest.raises(ConfigError) as caught:
        load(*arguments)
    assert "study.yaml: " in str(caught.value)
    return str(caught.value)


RESAVED = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", "  \n\n")},
    "markers": f"# A study\n---\n{CLEAN}...\n",
    "closing marker": f"{CLEAN}---\n",
    "tab after a colon": CLEAN.replace("rounds: ", "rounds:\t"),
    "anchor named twice": CLEAN.replace("lung", "&n lung").replace("96, 96", "&n 96, *n"),
    "json": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "dumped": yaml.safe_dump(yaml.safe_load(CLEAN), width=10),
    "all quoted": yaml.safe_dump(yaml.safe_load(CLEAN), default_style='"'),
    "letter case": CLEAN.replace("task: segmentation", "Task : SEGMENTATION"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "curly quotes": CLEAN.replace("lung", "\u201clung\u201d"),
    "backslashes": CLEAN.replace("data/", "data\\"),
    "short exponent": CLEAN.replace("1.0e-5", "1e-5"),
    "leading zero": CLEAN.replace("15", "015"),
    "whole float": CLEAN.replace("15", "15.0"),
    "yes": CLEAN.replace("true", "Yes"),
    "spaced part": CLEAN.replace("1/3", "1 / 3"),
}


@pytest.mark.parametrize("name", RESAVED)
def test_a_resaved_configuration_gives_the_clean_result(load, name):
    assert load(RESAVED[name]) == load()


def test_paths_are_relative_to_the_file_and_need_not_exist(load, folder):
    (folder / "own.safetensors").touch()
    config = load(CLEAN, "model.weights=own.safetensors", "sites.1.data=phantom:3")
    assert [site.data for site in load().sites] == [
        str(folder / "data/m\u00fcller.csv"),
        "/scans/b",
    ]
    assert config.sites[1].data == "phantom:3"
    assert config.model.weights == str(folder / "own.safetensors")
    assert load(CLEAN, "model.weights=timm/resnet18").model.weights == "timm/resnet18"


def test_text_stays_as_written_where_yaml_would_guess_another_type(load):
    text = CLEAN.replace("background, lung", "no, yes, 1.10, 1:30, 2024-01-01, null")
    config = load(text.replace("name: a", "name: 010"), "sites.b.label_map={0: no, 1: yes}")
    assert config.classes == ("no", "yes", "1.10", "1:30", "2024-01-01", "null")
    assert config.sites[0].name == "010"
    assert config.sites[1].label_map == {0: "no", 1: "yes"}


def test_overrides_reach_sections_and_sites_and_can_remove_a_section(load):
    config = load(
        CLEAN,
        "rounds=3",
        "dp=null",
        "training.learning_rate=1e-2",
        "sites[0].fault=nan",
        "sites.b.dp.epsilon=2",
        "image_size=[32, 48]",
        "model={backbone: unet, arguments: {channels: [4, 8], bias: false, act: relu}}",
    )
    assert (config.rounds, config.dp, config.training.learning_rate) == (3, None, 0.01)
    assert (config.sites[0].fault.kind, config.sites[1].dp.epsilon) == ("nan", 2)
    assert config.image_size == (32, 48)
    assert config.model.arguments == {"channels": [4, 8], "bias": False, "act": "relu"}


def test_an_override_of_one_alias_leaves_the_others_alone(load):
    sites = "sites:\n- &a {name: a, data: x, dp: {epsilon: 1}}\n- {<<: *a, name: b}\n"
    config = load(re.sub(r"sites:.*(?=rounds)", sites, CLEAN, flags=re.S), "sites.b.dp.epsilon=2")
    assert [site.dp.epsilon for site in config.sites] == [1, 2]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", "round: is not a setting. Did you mean `rounds`"),
        ("epsilon=3", "Did you mean `dp.epsilon`"),
        ("dp.epsilom=3", "dp.epsilom: is not a setting. Did you mean `epsilon`"),
        ("merge=avrage", "Did you mean `average`"),
        ("rounds=true", "rounds: cannot be 'true'. Write a whole number"),
        ("rounds=1.500", "Write a whole number"),
        ("rounds=0", "rounds: with 0 a study only evaluates, and needs `results`"),
        ("rounds=-1", "rounds: cannot be -1. Write a value that is at least 0"),
        ("rounds=[1]", "rounds: is a list"),
        ("gamma=.nan", "gamma: cannot be"),
        ("gamma=1e999", "gamma: "),
        ("gamma=0,5", "gamma: cannot be '0,5'"),
        ("allow_peer_visibility=1", "Write `true` or `false`"),
        ("allow_peer_visibility=false", "set `allow_peer_visibility: true`"),
        ("cohort_size=many", "Write a whole number or `all`"),
        ("dp=", "dp: has no value"),
        ("dp=false", "dp: cannot be 'false'"),
        ("dp={epsilon: 1,5}", "with a point"),
        ("dp={delta: 1e-6}", "dp.epsilon: is missing"),
        ("image_size=96", "Write a list"),
        ("image_size=[96]", "image_size: has 1 item(s). Give at least 2"),
        ("image_size=[99999, 99999]", "image_size: an input may hold"),
        ("preprocessing.spacing=[1, 1]", "preprocessing.spacing: resizing would undo it"),
        ("sites.0.part=4/3", "sites[0].part: '4/3' is not a part"),
        ("sites.0.name=../x", "sites[0].name: cannot be '../x'"),
        ("sites.0.fault=flip", "sites[0].fault: cannot be 'flip'"),
        ("sites.1.label_map={1: lungs}", "sites[1].label_map.1: 'lungs' is not in `classes`"),
        ("sites.c.part=1/2", "the list has no item 'c'"),
        ("rounds.x=1", "has no `x`"),
        ("rounds", "is not `key=value`"),
        ("rounds=[", "not valid YAML"),
        ("version=3", "version: cannot be '3'"),
    ],
)
def test_a_mistake_names_the_file_the_key_the_cause_and_the_remedy(load, override, message):
    assert message in refusal(load, CLEAN, override)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "rounds: 3\n", "line 13: `rounds` is set twice, also on line 8"),
        (CLEAN + "Rounds: 3\n", "rounds: is set twice"),
        (CLEAN.replace("  epsilon", "\tepsilon"), "line 11: not valid YAML"),
        (CLEAN.replace("  epsilon: 8\n  delta: 1.0e-5\n", ""), "dp: has no value"),
        (CLEAN.replace("[background, lung]", "\n- a\n  - b\n- c"), "indented unevenly"),
        (CLEAN.replace("/scans/b", '"C:\\Users\\b"'), "Write paths with /"),
        (CLEAN + "---\nseed: 1\n", "a second document"),
        (CLEAN + "seed: !!python/name:print\n", "tag"),
        (CLEAN + "training.steps: 3\n", "Nest it, as `training: {steps: ...}`"),
        (f"```yaml\n{CLEAN}```\n", "Remove the ```"),
        ("", "holds no `key: value` settings"),
        (b"PK\x03\x04\x14\0\0\0\x08\0\x9d\x81\xd8", "not plain text"),
        ("#" * 2**20 + "\n" + CLEAN, "past the limit of 1 MiB"),
        ("a: " + "[" * 5000, "past the limit of 32 levels"),
        ("a: &a [*a]", "what aliases repeat"),
        ("a:\n" + "- " * 200_000, "past the limit of 32 levels"),
        (CLEAN.replace("/scans/b", "*b"), "put it in quotes"),
        (CLEAN.replace("[96, 96]", "[96, 96"), "flow sequence on line 3"),
        (CLEAN + "model: {<<: 3}\n", "`<<` takes mappings"),
        (CLEAN.encode("utf-16")[:-1], "not plain text"),
        (
            "a0: &a0 [x]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(20)),
            "what aliases repeat",
        ),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_file_that_is_ambiguous_or_past_a_limit_is_refused(load, content, message):
    assert message in refusal(load, content)


def test_every_mistake_is_reported_at_once_with_its_line(load):
    text = CLEAN.replace("15", "many").replace("part", "prt").replace("epsilon: 8", "epsilon: -1")
    lines = refusal(load, text).splitlines()
    assert sorted(int(re.search(r"line (\d+)", line)[1]) for line in lines) == [5, 8, 11]


def test_a_missing_file_or_a_folder_is_a_configuration_error(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(ConfigError, match="secure-fl init"):
            load_config(path)


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text(":-[]{},&*!|>'\"\n\t\0 #1a~", max_size=4)
)
def test_damage_gives_a_configuration_or_a_configuration_error(load, position, cut, inserted):
    try:
        assert load(CLEAN[:position] + inserted + CLEAN[position + cut :]).sites
    except ConfigError as error:
        assert "study.yaml: " in str(error)


def test_site_key_is_read_in_either_case_and_never_quoted_back(tmp_path):
    path, key = tmp_path / "study.yaml", f"ed25519:{'ab' * 32}"
    path.write_text(tiny_study().model_dump_json())
    assert load_config(path, [f"sites.0.key=ed25519:{'AB' * 32}"]).sites[0].key == key
    with pytest.raises(ConfigError, match="same `key`"):
        load_config(path, [f"sites.0.key={key}", f"sites.1.key={key}"])
    with pytest.raises(ConfigError, match="is not a public key") as raised:
        load_config(path, ["sites.0.key=MC4CAQAwBQYDK2Vw"])
    assert "MC4CAQAw" not in str(raised.value)
