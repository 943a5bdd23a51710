"""DINOv2's and SAM's frozen image encoders, opened between each block's attention and MLP."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.errors import ConfigError
from secure_fl.models.encoders import EncoderShape, dinov2_layers, sam_layers, with_our_names
from secure_fl.models.photographic import IMAGENET_MEAN, IMAGENET_STD, normalised
from secure_fl.models.weights import fill, find, read_tensors, unwrapped

PatchGrid = tuple[int, int]
Shifts = tuple[nn.Module, nn.Module]
"""Two layers that read what attention reads, and add to its queries and to its values."""


class Trunk(nn.Module, ABC):
    """Tokens are (images, positions, channels); the patches come last, row by row."""

    output_width: int

    def __init__(self, model: Any, shape: EncoderShape, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.model: Any = model.requires_grad_(False).eval()
        self.shape, self.architecture = shape, dict(architecture)
        self.width, self.depth = shape.hidden_size, shape.num_hidden_layers
        self.heads, self.patch = shape.num_attention_heads, shape.patch_size

    def normalise(self, images: Tensor) -> Tensor:
        return normalised(images, self.architecture["mean"], self.architecture["std"])

    @abstractmethod
    def embed(self, pixels: Tensor) -> Tensor: ...

    @abstractmethod
    def attend(
        self, block: int, tokens: Tensor, grid: PatchGrid, shifts: Shifts | None = None
    ) -> Tensor:
        """What the block's attention adds."""

    @abstractmethod
    def feed(self, block: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """What the block's MLP reads, and what it adds."""

    @abstractmethod
    def output(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        """The encoder's last feature map."""

    def _by_head(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 2, (self.heads, -1)).transpose(1, 2)


def _shifted(projected: Sequence[Tensor], normed: Tensor, shifts: Shifts | None) -> list[Tensor]:
    query, key, value = projected
    if shifts:
        query, value = query + shifts[0](normed), value + shifts[1](normed)
    return [query, key, value]


def as_map(tokens: Tensor, grid: PatchGrid) -> Tensor:
    return torch.unflatten(tokens[:, -grid[0] * grid[1] :].transpose(1, 2), 2, grid).contiguous()


class _Dinov2(Trunk):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        shape = _shape(architecture, image_size=224, patch_size=14)
        super().__init__(dinov2_layers(shape), shape, architecture)
        self.output_width = self.width
        self.register_load_state_dict_pre_hook(_rename)  # type: ignore[no-untyped-call]

    def embed(self, pixels: Tensor) -> Tensor:
        embeddings, side = self.model.embeddings, self.shape.image_size // self.patch
        patches = embeddings.patch_embeddings.projection(pixels)
        first, places = embeddings.position_embeddings.split([1, side**2], 1)
        if (grid := patches.shape[2:]) != (side, side):
            places = places.unflatten(1, (side, side)).movedim(-1, 1)
            places = F.interpolate(places, grid, mode="bicubic").flatten(2).mT
        token = embeddings.cls_token.expand(pixels.shape[0], -1, -1)
        return torch.cat([token, patches.flatten(2).mT], 1) + torch.cat([first, places], 1)

    def attend(
        self, block: int, tokens: Tensor, grid: PatchGrid, shifts: Shifts | None = None
    ) -> Tensor:
        layer = self.model.encoder.layer[block]
        inward, outward = layer.attention.attention.children(), layer.attention.output.dense
        normed = layer.norm1(tokens)
        projected = _shifted([linear(normed) for linear in inward], normed, shifts)
        query, key, value = map(self._by_head, projected)
        attended = F.scaled_dot_product_attention(query, key, value)
        added: Tensor = outward(attended.transpose(1, 2).flatten(2)) * layer.layer_scale1.lambda1
        return added

    def feed(self, block: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.model.encoder.layer[block]
        normed = layer.norm2(tokens)
        if self.shape.use_swiglu_ffn:
            gate, values = layer.mlp.weights_in(normed).chunk(2, -1)
            added = layer.mlp.weights_out(F.silu(gate) * values)
        else:
            added = layer.mlp.fc2(layer.mlp.act(layer.mlp.fc1(normed)))
        return normed, added * layer.layer_scale2.lambda1

    def output(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        return as_map(self.model.layernorm(tokens), grid)


def _rename(_trunk: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    renamed = with_our_names(state)
    state.clear()
    state.update(renamed)


class _Sam(Trunk):
    def __init__(self, architecture: Mapping[str, Any]) -> None:
        shape = _shape(architecture, image_size=1024, patch_size=16)
        super().__init__(sam_layers(shape), shape, architecture)
        self.output_width = shape.output_channels

    def embed(self, pixels: Tensor) -> Tensor:
        encoder = self.model.vision_encoder
        patches: Tensor = encoder.patch_embed.projection(pixels)
        if encoder.pos_embed is not None:
            positions = encoder.pos_embed.movedim(-1, 1)
            size = patches.shape[2:]
            patches = patches + F.interpolate(positions, size, mode="bicubic", antialias=True)
        return patches.flatten(2).transpose(1, 2).contiguous()

    def attend(
        self, block: int, tokens: Tensor, grid: PatchGrid, shifts: Shifts | None = None
    ) -> Tensor:
        layer = self.model.vision_encoder.layers[block]
        normed, qkv = layer.layer_norm1(tokens), layer.attn.qkv
        # Projected before the grid is padded to whole windows, which for a small image would be
        # most of the work. The bias comes afterwards, since the padding gets it too.
        x = F.linear(normed, qkv.weight)
        if shifts:
            x = torch.cat(_shifted(x.chunk(3, 2), normed, shifts), 2)
        x = x.unflatten(1, grid)
        if size := layer.window_size:
            # Windows are folded into dimension 0 only in here, where nothing is trainable.
            x = F.pad(x, (0, 0, 0, -grid[1] % size, 0, -grid[0] % size))
            windows = x.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
            x = self._attended(layer.attn, windows.flatten(0, 2))
            x = x.reshape(*windows.shape[:5], -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)
            x = x[:, : grid[0], : grid[1]].contiguous()
        else:
            x = self._attended(layer.attn, x)
        added: Tensor = layer.attn.proj(x.flatten(1, 2))
        return added

    def _attended(self, attention: Any, x: Tensor) -> Tensor:
        """Attention within each (rows, columns) grid of unbiased queries, keys and values."""
        grid, bias, offsets = x.shape[1:3], attention.qkv.bias, None
        x = x if bias is None else x + bias.to(x.dtype)
        query, key, value = map(self._by_head, x.flatten(1, 2).chunk(3, 2))
        if self.shape.use_rel_pos:
            placed = query.unflatten(2, grid)
            rows = torch.einsum("...yxc,ykc->...yxk", placed, _pairs(attention.rel_pos_h, grid[0]))
            columns = torch.einsum(
                "...yxc,xkc->...yxk", placed, _pairs(attention.rel_pos_w, grid[1])
            )
            offsets = (rows.unsqueeze(-1) + columns.unsqueeze(-2)).reshape(*query.shape[:3], -1)
        attended = F.scaled_dot_product_attention(query, key, value, offsets)
        return attended.transpose(1, 2).reshape(*x.shape[:3], -1)

    def feed(self, block: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.model.vision_encoder.layers[block]
        normed = layer.layer_norm2(tokens)
        return normed, layer.mlp.lin2(layer.mlp.act(layer.mlp.lin1(normed)))

    def output(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        neck, x = self.model.vision_encoder.neck, torch.unflatten(tokens, 1, grid)
        for convolution, norm in ((neck.conv1, neck.layer_norm1), (neck.conv2, neck.layer_norm2)):
            x = norm(convolution(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return x.permute(0, 3, 1, 2)


def _pairs(by_distance: Tensor, length: int) -> Tensor:
    """(length, length, channels): SAM's embedding of each distance, stretched to this axis."""
    stretched = F.interpolate(by_distance.T[None], 2 * length - 1, mode="linear")[0].T
    places = torch.arange(length, device=by_distance.device)
    return stretched[places[:, None] - places + length - 1]


_TRUNKS: dict[str, type[_Dinov2 | _Sam]] = {"dinov2": _Dinov2, "sam": _Sam}


def blank_trunk(backbone: str, architecture: Mapping[str, Any]) -> Trunk:
    """Build an unshared trunk, for saved weights to fill."""
    return _TRUNKS[backbone](architecture)


@cache
def pretrained_trunk(backbone: str, weights: str) -> Trunk:
    architecture = _read_architecture(backbone, weights)
    # Built without storage: initialising weights would be wasted, and would advance the generator.
    with torch.device("meta"):
        trunk = blank_trunk(backbone, architecture)
    tensors = unwrapped(with_our_names(read_tensors(weights)), trunk.model)
    # The file may also hold a classifier, or SAM's decoder.
    used = {name: tensors[name] for name in trunk.model.state_dict() if name in tensors}
    fill(trunk.model, used, weights, "Give a folder written by transformers' `save_pretrained`")
    return trunk


def _read_architecture(backbone: str, weights: str) -> dict[str, Any]:
    encoder = read_json(weights, "config.json")
    kind = encoder.get("model_type")
    if kind not in (backbone, f"{backbone}_vision_model"):
        found = f"is a {kind} model" if kind else "has no config.json that names a model"
        raise ConfigError(
            f"model.weights: {weights} {found}. Give a {backbone} model as transformers saves "
            f"it, such as {USUAL_WEIGHTS[backbone]}"
        )
    given = encoder.get("vision_config", encoder)
    shape = {key: value for key, value in given.items() if key in EncoderShape.model_fields}
    pixels = read_json(weights, "preprocessor_config.json")
    if not pixels.get("do_normalize", True):
        return {"encoder": shape, "mean": [0.0], "std": [1.0]}
    return {
        "encoder": shape,
        "mean": pixels.get("image_mean", list(IMAGENET_MEAN)),
        "std": pixels.get("image_std", list(IMAGENET_STD)),
    }


def _shape(architecture: Mapping[str, Any], **usual: int) -> EncoderShape:
    try:
        return EncoderShape.model_validate({**usual, **architecture["encoder"]})
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"model.weights: the encoder's `{first['loc'][0]}` cannot be used: {first['msg']}. "
            "Correct its config.json, or give other weights"
        ) from None


def read_json(weights: str, name: str) -> dict[str, Any]:
    path = find(weights, name)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError):
        raise ConfigError(f"model.weights: {path} is not a JSON object. Copy it again") from None
