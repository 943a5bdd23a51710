"""`torch.jit.script` gives a model that needs only torch."""

import io
from functools import reduce

import monai
import pytest
import torch
from safetensors.torch import save_file

from secure_fl.export.bundle import write_bundle
from secure_fl.export.model_files import write_model
from secure_fl.models.build import build_network
from secure_fl.models.resnet import _resnet
from tests.models.studies import images, perturbed, study

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")


@pytest.fixture(scope="module")
def all_models(models, tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet") / "model.safetensors"
    save_file(_resnet().state_dict(), path)
    own = {"backbone": "monai.networks.nets:AttentionUnet"}
    own["arguments"] = {"channels": [2, 4], "strides": [2]}
    return models | {"resnet18": {"weights": str(path)}, "own": own}


CASES = [(name, {}) for name in ("resnet18", "unet", "segresnet-file", "dinov2-med2d", "h_sam")]
CASES += [
    ("resnet18", {"dp": {"epsilon": 8}}),
    ("resnet18", {"task": "classification"}),
    ("segresnet", {"image_size": (10, 8, 6)}),
    pytest.param("own", {}, marks=pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")),
]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_a_scripted_network_gives_its_logits_for_any_batch_on_any_device(
    all_models, name, settings
):
    config, file = study(all_models[name], **settings), io.BytesIO()
    network = perturbed(build_network(config)).train()
    torch.jit.save(torch.jit.script(network), file)
    assert network.training
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    for count in (1, 4):
        batch = images(config, count)
        torch.testing.assert_close(scripted(batch), network.eval()(batch), atol=1e-4, rtol=1e-4)
    with pytest.raises(torch.jit.Error, match="takes a batch of images of shape"):
        scripted(batch[..., 1:])
    # The meta device computes nothing, but refuses a tensor that the trace has left on the CPU.
    for name, tensor in scripted.state_dict().items():
        *path, last = name.split(".")
        setattr(reduce(getattr, path, scripted), last, tensor.to("meta"))
    assert scripted(batch.to("meta")).is_meta


def test_monai_exports_the_default_models_bundle_to_torchscript(all_models, tmp_path):
    config = study(all_models["resnet18"])
    network = perturbed(build_network(config)).eval()
    write_bundle(network, write_model(network, config, tmp_path, config.sites[0]), tmp_path)
    monai.bundle.ckpt_export(
        "network_def",
        str(tmp_path / "models" / "model.ts"),
        str(tmp_path / "models" / "model.pt"),
        str(tmp_path / "configs" / "metadata.json"),
        str(tmp_path / "configs" / "inference.json"),
    )
    scripted = torch.jit.load(tmp_path / "models" / "model.ts")
    torch.testing.assert_close(scripted(images(config)), network(images(config)))
