"""The layers of DINOv2's and SAM's image encoders, under the names in their published files.

The transformers library renames its layers between releases. Names are part of the digest that
sites compare, and of every exported model, so the layers are built here.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt
from torch import Tensor, nn

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "gelu_new": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}

# As later releases of transformers 5 name DINOv2's layers, and so some earlier exported models.
_RENAMED = {
    ".attention.q_proj.": ".attention.attention.query.",
    ".attention.k_proj.": ".attention.attention.key.",
    ".attention.v_proj.": ".attention.attention.value.",
    ".attention.o_proj.": ".attention.output.dense.",
    ".mlp.down_proj.": ".mlp.weights_out.",
}


class EncoderShape(BaseModel, frozen=True):
    """All that is read of config.json: no path, and nothing that names code to fetch or run."""

    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    num_channels: PositiveInt = 3
    image_size: PositiveInt
    patch_size: PositiveInt
    mlp_ratio: PositiveFloat = 4
    hidden_act: Literal["gelu", "gelu_pytorch_tanh", "gelu_new", "relu", "silu"] = "gelu"
    layer_norm_eps: PositiveFloat = 1e-6
    qkv_bias: bool = True
    # Only DINOv2 has these.
    use_mask_token: bool = True
    use_swiglu_ffn: bool = False
    # Only SAM has these.
    mlp_dim: PositiveInt | None = None
    output_channels: PositiveInt = 256
    use_abs_pos: bool = True
    use_rel_pos: bool = True
    window_size: int = 14
    global_attn_indexes: tuple[int, ...] = (2, 5, 8, 11)


def with_our_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the tensors of a DINOv2 that any release of transformers 5 has named."""
    renamed = {}
    for name, tensor in tensors.items():
        for theirs, ours in _RENAMED.items():
            name = name.replace(theirs, ours)
        renamed[name] = tensor
    for gate in [name for name in renamed if ".mlp.gate_proj." in name]:
        if (up := gate.replace(".gate_proj.", ".up_proj.")) in renamed:
            both = torch.cat([renamed.pop(gate), renamed.pop(up)])
            renamed[gate.replace(".gate_proj.", ".weights_in.")] = both
    return renamed


def _named(**members: object) -> Any:
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


def _table(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(size))


def _patches(shape: EncoderShape) -> Any:
    size = shape.patch_size
    return _named(projection=nn.Conv2d(shape.num_channels, shape.hidden_size, size, size))


def dinov2_layers(shape: EncoderShape) -> Any:
    width, side = shape.hidden_size, shape.image_size // shape.patch_size
    norm = partial(nn.LayerNorm, width, shape.layer_norm_eps)

    def mlp() -> Any:
        hidden = int(width * shape.mlp_ratio)
        if not shape.use_swiglu_ffn:
            act = _ACTIVATIONS[shape.hidden_act]()
            return _named(fc1=nn.Linear(width, hidden), act=act, fc2=nn.Linear(hidden, width))
        hidden = (int(hidden * 2 / 3) + 7) // 8 * 8
        return _named(weights_in=nn.Linear(width, 2 * hidden), weights_out=nn.Linear(hidden, width))

    def block() -> Any:
        inward = {n: nn.Linear(width, width, shape.qkv_bias) for n in ("query", "key", "value")}
        outward = _named(dense=nn.Linear(width, width))
        return _named(
            norm1=norm(),
            attention=_named(attention=_named(**inward), output=outward),
            layer_scale1=_named(lambda1=_table(width)),
            norm2=norm(),
            mlp=mlp(),
            layer_scale2=_named(lambda1=_table(width)),
        )

    embeddings = _named(
        cls_token=_table(1, 1, width),
        mask_token=_table(1, width) if shape.use_mask_token else None,
        position_embeddings=_table(1, side**2 + 1, width),
        patch_embeddings=_patches(shape),
    )
    blocks = nn.ModuleList(block() for _ in range(shape.num_hidden_layers))
    return _named(embeddings=embeddings, encoder=_named(layer=blocks), layernorm=norm())


def sam_layers(shape: EncoderShape) -> Any:
    width, side = shape.hidden_size, shape.image_size // shape.patch_size
    hidden, out = shape.mlp_dim or int(width * shape.mlp_ratio), shape.output_channels
    norm = partial(nn.LayerNorm, width, shape.layer_norm_eps)

    def block(index: int) -> Any:
        window = 0 if index in shape.global_attn_indexes else shape.window_size
        distances = (2 * (window or side) - 1, width // shape.num_attention_heads)
        attention = _named(
            **{f"rel_pos_{axis}": _table(*distances) for axis in "hw" if shape.use_rel_pos},
            qkv=nn.Linear(width, 3 * width, shape.qkv_bias),
            proj=nn.Linear(width, width),
        )
        act = _ACTIVATIONS[shape.hidden_act]()
        mlp = _named(lin1=nn.Linear(width, hidden), act=act, lin2=nn.Linear(hidden, width))
        return _named(
            layer_norm1=norm(), attn=attention, layer_norm2=norm(), mlp=mlp, window_size=window
        )

    encoder = _named(
        pos_embed=_table(1, side, side, width) if shape.use_abs_pos else None,
        patch_embed=_patches(shape),
        layers=nn.ModuleList(map(block, range(shape.num_hidden_layers))),
        neck=_named(
            conv1=nn.Conv2d(width, out, 1, bias=False),
            layer_norm1=nn.LayerNorm(out, 1e-6),
            conv2=nn.Conv2d(out, out, 3, padding=1, bias=False),
            layer_norm2=nn.LayerNorm(out, 1e-6),
        ),
    )
    return _named(vision_encoder=encoder)
