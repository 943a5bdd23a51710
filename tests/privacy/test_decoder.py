"""The decoder that DP chooses."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from secure_fl.config.study import StudyConfig
from secure_fl.errors import ConfigError
from secure_fl.export.model_files import read_description, read_network
from secure_fl.jobs.finish import finish
from secure_fl.leakage.measure import attack_models
from secure_fl.models.decoder import Decoder, ShallowDecoder, make_readout
from secure_fl.models.hub import HubUnreachable
from secure_fl.training.leakage_inputs import read_inputs
from secure_fl.training.learner import Learner
from secure_fl.training.peers_view import PeersView
from tests.privacy.sites import privacy_of, site_data, study

RESNET = {"backbone": "resnet18"}


def readout(config):
    return type(make_readout(config, [4, 8]))


def test_dp_at_any_site_chooses_the_shallow_decoder_unless_one_is_named():
    sites = [{"name": name, "data": "x"} for name in "abc"]
    sites[2]["dp"] = {"epsilon": 1}
    assert readout(study(model=RESNET)) is ShallowDecoder
    assert (
        readout(study(model=RESNET, sites=sites).model_copy(update={"dp": None})) is ShallowDecoder
    )
    assert readout(study(model=RESNET).model_copy(update={"dp": None})) is Decoder
    assert readout(study(model=RESNET | {"decoder": "pyramid"})) is Decoder


def test_naming_a_decoder_changes_the_hash():
    named = study(model=RESNET | {"decoder": "pyramid"})
    assert named.digest() != study(model=RESNET).digest()
    assert StudyConfig.model_validate_json(named.model_dump_json()) == named


def test_a_decoder_that_would_be_ignored_is_refused():
    with pytest.raises(ValidationError, match="`decoder` has no effect on unet"):
        study(model={"backbone": "unet", "decoder": "shallow"})
    with pytest.raises(ConfigError, match="no effect on classification"):
        readout(study(model=RESNET | {"decoder": "shallow"}, task="classification"))


def test_a_channels_offset_changes_nothing_even_on_a_map_of_one_pixel():
    decoder = ShallowDecoder([4, 8], 8, 3, (9, 7))
    maps = [torch.randn(1, 4, 3, 2), torch.randn(1, 8, 1, 1)]
    shifted = [x + torch.randn(x.shape[1], 1, 1) for x in maps]
    assert decoder(maps).shape == (1, 3, 9, 7)
    assert torch.allclose(decoder(maps), decoder(shifted), atol=1e-4)


def test_a_model_with_the_decoder_that_dp_chose_is_exported_and_attacked(tmp_path, monkeypatch):
    monkeypatch.setattr("secure_fl.leakage.measure._REFERENCE_STEPS", 1)
    config = study(model=RESNET, image_size=[32, 32], channels=3)
    data = site_data(config, [1] * 4)
    privacy = privacy_of(config, data, tmp_path / "ledger")
    try:
        learner = Learner(config, config.sites[0], data, privacy=privacy)
    except HubUnreachable as error:
        pytest.skip(f"the pretrained weights are unavailable: {error}")
    learner.train(1)
    finish(learner, tmp_path)
    loaded = read_network(tmp_path / "model", read_description(tmp_path / "model"))
    images = torch.tensor(np.stack([sample.image for sample in data.test.samples]))
    assert torch.allclose(loaded(images), learner.network.eval()(images), atol=1e-5)
    assert attack_models(config, "a", data, read_inputs(tmp_path), PeersView(tmp_path)).members == 4
