import pytest

from secure_fl.config.options import read_values
from secure_fl.config.study import StudyConfig
from secure_fl.config.text import decode
from secure_fl.errors import InputError


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("rounds", "010", 10),
        ("dp", "null", None),
        ("dp.delta", "1e-6", 1e-6),
        ("dp", "{epsilon: 2}", {"epsilon": 2}),
        ("training.balance_classes", "no", False),
        ("model.arguments.bias", "false", False),
        ("model.arguments.channels", "[4, 8]", [4, 8]),
        ("model.frozen", "[no]", ["no"]),
        ("merge", "none", "none"),
    ],
)
def test_an_option_gets_the_type_of_its_setting(key, text, value):
    assert read_values(StudyConfig, {key: text}, "--methods") == {key: value}


@pytest.mark.parametrize(
    ("text", "message"), [("yes", "cannot be 'yes'. Write a whole number"), ("[", "not valid YAML")]
)
def test_a_wrong_option_is_named(text, message):
    with pytest.raises(InputError, match=f"--methods: rounds: {message}"):
        read_values(StudyConfig, {"rounds": text}, "--methods")


def test_no_is_not_passed_on_as_text_which_a_network_would_take_for_true():
    with pytest.raises(InputError, match="bias: is unclear"):
        read_values(StudyConfig, {"model.arguments.bias": "no"}, "--methods")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["\u0418\u0432\u0430\u043d\u043e\u0432", "\u7530\u4e2d", "a"])
def test_unicode_is_never_taken_for_windows_1252(name, encoding):
    text = f"image,label\n{name},,,,,,,,\n,,,,,,,\n-----,=====\n\x1a"
    assert decode(text.encode(encoding)) == text
