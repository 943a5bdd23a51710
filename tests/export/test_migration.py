"""`model.json` states every setting, and an older one is completed as it is read."""

import json

import pytest
from pydantic import BaseModel

from secure_fl.config.exported import read_exported
from secure_fl.export.model_files import read_description
from tests.data.files import paired, study
from tests.export.test_export import trained

# As release 0.2.0 wrote it for `resnet18` with patches, from a study without `version: 2`.
FORMAT_1 = {
    "version": 1,
    "written_by": "0.2.0",
    "site": "north",
    "recipe": {
        "task": "segmentation",
        "classes": ["background", "organ"],
        "image_size": [32, 32],
        "channels": 3,
        "preprocessing": {"intensity": "auto", "window": None, "fit": "patches", "spacing": None},
        "shift": None,
    },
    "files_an_image": 1,
    "model": {
        "backbone": "resnet18",
        "adapter": "bottleneck",
        **dict.fromkeys(("weights", "adapter_width", "adapter_blocks", "decoder", "width")),
        **{"arguments": {}, "head": None, "frozen": [], "local": [], "shared": None},
    },
    "network": {},
    "weights_sha256": "0" * 64,
}


def as_format_1(folder, release):
    """Keep only what format 1 has a key for."""

    def kept(fields, like):
        sections = {"recipe", "preprocessing", "model"} & like.keys()
        return {
            key: kept(fields[key], like[key]) if key in sections else fields[key] for key in like
        }

    fields = kept(json.loads((folder / "model.json").read_text()), FORMAT_1)
    (folder / "model.json").write_text(json.dumps(fields | {"version": 1, "written_by": release}))


def described(folder, fields):
    (folder / "model.json").write_text(json.dumps(fields))
    return read_description(folder)


def left_to_defaults(section):
    inner = (value for _, value in section if isinstance(value, BaseModel))
    own = type(section).model_fields.keys() - section.model_fields_set
    return own.union(*map(left_to_defaults, inner))


def test_a_new_model_leaves_no_setting_to_a_default(tmp_path):
    trained(study(paired(tmp_path / "data", 6)), tmp_path, 0)
    description = read_description(tmp_path / "model")
    assert json.loads((tmp_path / "model/model.json").read_text())["version"] == 3
    assert not left_to_defaults(description)
    assert (description.dicom_output, description.unnamed_channels) == ("seg", "refused")


@pytest.mark.parametrize(
    "release, padding, channels",
    [("0.1.0", "kept", "alphabetical"), ("0.2.0", "ignored", "refused")],
)
def test_an_old_model_gets_its_own_releases_settings(release, padding, channels, tmp_path):
    description = described(tmp_path, FORMAT_1 | {"written_by": release})
    # A new setting of a model needs a migration that gives older models their value.
    assert not left_to_defaults(description)
    assert (description.dicom_output, description.unnamed_channels) == ("capture", channels)
    config = description.as_study()
    assert (config.model.encoder, config.model.decoder) == ("frozen", "pyramid")
    assert (config.preprocessing.bits, config.preprocessing.dicom_padding) == (32, padding)
    assert (config.preprocessing.dicom_units, description.units) == ("stored", ())
    assert config.preprocessing.volume_axes == "patient"
    start = read_exported(str(tmp_path)).architecture
    assert (start["encoder"], start["decoder"]) == ("frozen", "pyramid")


def test_what_an_old_model_states_is_kept(tmp_path):
    recipe = FORMAT_1["recipe"]
    fields = FORMAT_1 | {
        "version": 2,
        "dicom_output": "seg",
        "recipe": recipe | {"preprocessing": recipe["preprocessing"] | {"bits": 16}},
        "model": FORMAT_1["model"] | {"encoder": "adapted", "decoder": "detailed"},
    }
    description = described(tmp_path, fields)
    config = description.as_study()
    assert (config.model.encoder, config.model.decoder) == ("adapted", "detailed")
    assert (config.preprocessing.bits, description.dicom_output) == (16, "seg")
