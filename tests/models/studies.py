"""Small studies, and tiny random stand-ins for pretrained weights."""

import torch
from safetensors.torch import save_file

from secure_fl.config.study import StudyConfig
from tests.surroundings import real_transformers

TINY_MONAI = {
    "unet": {"channels": [4, 8, 8], "strides": [2, 2], "num_res_units": 1, "norm": "batch"},
    "segresnet": {"blocks_down": [1, 1, 1], "blocks_up": [1, 1], "dropout_prob": 0.5},
}


def study(model, **settings):
    usual = {"classes": ("a", "b", "c"), "image_size": (24, 20)}
    sites = [{"name": "only", "data": "phantom:1"}]
    return StudyConfig.model_validate({**usual, "sites": sites, "model": model, **settings})


def images(config, count=2):
    shape = (count, config.input_channels, *config.image_size)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def perturbed(network):
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in network.trainable().values():
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return network


def _scrambled(module):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return module.eval()


_ENCODER = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_ENCODER |= {"image_size": 32, "patch_size": 8}
_WINDOWS = {"window_size": 3, "global_attn_indexes": [1], "mlp_dim": 32}


def save_transformer(backbone, folder, **dinov2):
    """Write a three-block encoder for 32 x 32 images to `folder`, and return it."""
    transformers = real_transformers()
    if backbone == "dinov2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**_ENCODER, **dinov2))
    else:
        config = transformers.SamVisionConfig(**_ENCODER, **_WINDOWS, output_channels=8)
        model = transformers.SamVisionModel(config)
    _scrambled(model).save_pretrained(folder)
    return model


def save_whole_sam(folder):
    """Write that encoder with a prompt encoder and a mask decoder to `folder`, and return all."""
    transformers = real_transformers()
    config = transformers.SamConfig(
        vision_config={**_ENCODER, **_WINDOWS, "output_channels": 64, "num_pos_feats": 32},
        prompt_encoder_config={"hidden_size": 64, "image_size": 32, "patch_size": 8},
        mask_decoder_config={"hidden_size": 64, "mlp_dim": 16, "num_attention_heads": 2},
    )
    model = _scrambled(transformers.SamModel(config))
    model.save_pretrained(folder)
    return model


def save_monai(backbone, path, dims=2, out_channels=3):
    """Write a network made with `TINY_MONAI[backbone]` to `path`, and return it."""
    import monai

    build = monai.networks.nets.UNet if backbone == "unet" else monai.networks.nets.SegResNet
    inputs = {"spatial_dims": dims, "in_channels": 3 if dims == 2 else 1}
    model = _scrambled(build(**inputs, out_channels=out_channels, **TINY_MONAI[backbone]))
    save_file(model.state_dict(), path)
    return model


def tiny_models(folder):
    """A `model` section for each built-in backbone that needs no download."""
    models = {name: {"backbone": name, "width": 2} for name in TINY_MONAI}
    for name, arguments in TINY_MONAI.items():
        path = folder / f"{name}.safetensors"
        save_monai(name, path)
        models[f"{name}-file"] = {"backbone": name, "weights": str(path), "arguments": arguments}
    for name in ("dinov2", "sam"):
        save_transformer(name, folder / name)
        models[name] = {"backbone": name, "weights": str(folder / name), "adapter_blocks": 2}
        models[f"{name}-med2d"] = {**models[name], "adapter": "sam_med2d"}
        for adapter in ("med_sa", "lora"):
            models[f"{name}-{adapter}"] = {**models[name], "adapter": adapter}
    save_whole_sam(folder / "whole")
    models["h_sam"] = {**models["sam-lora"], "weights": str(folder / "whole"), "decoder": "h_sam"}
    return models
