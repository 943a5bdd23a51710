"""DINOv2's and SAM's frozen image encoders, opened between each block's attention and MLP."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.errors import ConfigError
from secure_fl.models.photographic import IMAGENET_MEAN, IMAGENET_STD, normalised
from secure_fl.models.weights import find, weights_file

PatchGrid = tuple[int, int]
Shifts = tuple[nn.Module, nn.Module]
"""Two layers that read what attention reads, and add to its queries and to its values."""


class Trunk(nn.Module, ABC):
    """Tokens are (images, positions, channels); the patches come last, row by row."""

    def __init__(self, model: Any, architecture: Mapping[str, Any]) -> None:
        super().__init__()
        self.model: Any = model.requires_grad_(False).eval()
        self.architecture = dict(architecture)
        self.width: int = model.config.hidden_size
        self.depth: int = model.config.num_hidden_layers
        self.heads: int = model.config.num_attention_heads
        self.patch: int = model.config.patch_size
        self.output_width: int = getattr(model.config, "output_channels", self.width)

    def train(self, mode: bool = True) -> Self:
        # Dropout in a frozen block would make its cached output wrong.
        return super().train(False)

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
    def embed(self, pixels: Tensor) -> Tensor:
        tokens: Tensor = self.model.embeddings(pixels)
        return tokens

    def attend(
        self, block: int, tokens: Tensor, grid: PatchGrid, shifts: Shifts | None = None
    ) -> Tensor:
        layer = self.model.encoder.layer[block]
        # By their order, since their names differ between releases of transformers.
        *inward, outward = (m for m in layer.attention.modules() if isinstance(m, nn.Linear))
        normed = layer.norm1(tokens)
        projected = _shifted([linear(normed) for linear in inward], normed, shifts)
        query, key, value = map(self._by_head, projected)
        attended = F.scaled_dot_product_attention(query, key, value)
        added: Tensor = layer.layer_scale1(outward(attended.transpose(1, 2).flatten(2)))
        return added

    def feed(self, block: int, tokens: Tensor) -> tuple[Tensor, Tensor]:
        layer = self.model.encoder.layer[block]
        normed = layer.norm2(tokens)
        return normed, layer.layer_scale2(layer.mlp(normed))

    def output(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        return as_map(self.model.layernorm(tokens), grid)


class _Sam(Trunk):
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
        if layer.window_size:
            # Windows are folded into dimension 0 only in here, where nothing is trainable.
            windows, padded = layer.window_partition(x, layer.window_size)
            x = self._attended(layer.attn, windows)
            x = layer.window_unpartition(x, layer.window_size, padded, grid)
        else:
            x = self._attended(layer.attn, x)
        added: Tensor = layer.attn.proj(x.flatten(1, 2))
        return added

    def _attended(self, attention: Any, x: Tensor) -> Tensor:
        """Attention within each (rows, columns) grid of unbiased queries, keys and values."""
        grid, bias, offsets = x.shape[1:3], attention.qkv.bias, None
        x = x if bias is None else x + bias.to(x.dtype)
        query, key, value = map(self._by_head, x.flatten(1, 2).chunk(3, 2))
        if attention.use_rel_pos:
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
        return normed, layer.mlp(normed)

    def output(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        out: Tensor = self.model.vision_encoder.neck(tokens.unflatten(1, grid))
        return out


def _pairs(by_distance: Tensor, length: int) -> Tensor:
    """(length, length, channels): SAM's embedding of each distance, stretched to this axis."""
    stretched = F.interpolate(by_distance.T[None], 2 * length - 1, mode="linear")[0].T
    places = torch.arange(length, device=by_distance.device)
    return stretched[places[:, None] - places + length - 1]


_TRUNKS: dict[str, type[_Dinov2 | _Sam]] = {"dinov2": _Dinov2, "sam": _Sam}


@contextmanager
def _model_class(backbone: str) -> Iterator[Any]:
    """transformers' class for the encoder, with its reports on unused weights silenced."""
    try:
        import transformers
    except ImportError:
        raise ConfigError(
            f"model.backbone: {backbone} needs the transformers library. "
            "Install it with `pip install 'secure-fl[foundation]'`"
        ) from None
    log = transformers.logging
    verbosity, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        yield transformers.Dinov2Model if backbone == "dinov2" else transformers.SamVisionModel
    finally:
        log.set_verbosity(verbosity)
        if bars:
            log.enable_progress_bar()


def blank_trunk(backbone: str, architecture: Mapping[str, Any]) -> Trunk:
    """Build an unshared trunk with random weights, for saved ones to replace."""
    with _model_class(backbone) as model_class:
        model = model_class(model_class.config_class(**_shape(architecture["encoder"])))
    return _TRUNKS[backbone](model, architecture)


@cache
def pretrained_trunk(backbone: str, weights: str) -> Trunk:
    with _model_class(backbone) as model_class, torch.random.fork_rng(devices=[]):
        architecture = _read_architecture(backbone, weights)
        try:
            model, report = model_class.from_pretrained(
                weights_file(weights).parent,
                config=model_class.config_class(**architecture["encoder"]),
                dtype=torch.float32,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"model.weights: {weights} cannot be read ({error}). Copy it again"
            ) from None
    # transformers would leave these random, and carry on.
    if lacking := sorted([*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])]):
        raise ConfigError(
            f"model.weights: {weights} lacks {len(lacking)} tensors that its config.json calls "
            f"for, such as {lacking[0]}. Give a folder written by `save_pretrained`"
        )
    return _TRUNKS[backbone](model, architecture)


def _read_architecture(backbone: str, weights: str) -> dict[str, Any]:
    encoder = read_json(weights, "config.json")
    kind = encoder.get("model_type")
    if kind not in (backbone, f"{backbone}_vision_model"):
        found = f"is a {kind} model" if kind else "has no config.json that names a model"
        raise ConfigError(
            f"model.weights: {weights} {found}. Give a {backbone} model as transformers saves "
            f"it, such as {USUAL_WEIGHTS[backbone]}"
        )
    shape = _shape(encoder.get("vision_config", encoder))
    pixels = read_json(weights, "preprocessor_config.json")
    if not pixels.get("do_normalize", True):
        return {"encoder": shape, "mean": [0.0], "std": [1.0]}
    return {
        "encoder": shape,
        "mean": pixels.get("image_mean", list(IMAGENET_MEAN)),
        "std": pixels.get("image_std", list(IMAGENET_STD)),
    }


def _shape(encoder: Mapping[str, Any]) -> dict[str, Any]:
    """Only the shape of the network: no path, and nothing that names code to fetch or run."""
    return {key: value for key, value in encoder.items() if key in _SHAPE}


_SHAPE = frozenset((
    "global_attn_indexes", "hidden_act", "hidden_size", "image_size", "layer_norm_eps", "mlp_dim",
    "mlp_ratio", "num_attention_heads", "num_channels", "num_hidden_layers", "output_channels",
    "patch_size", "qkv_bias", "use_abs_pos", "use_mask_token", "use_rel_pos", "use_swiglu_ffn",
    "window_size",
))  # fmt: skip


def read_json(weights: str, name: str) -> dict[str, Any]:
    path = find(weights, name)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (TypeError, ValueError):
        raise ConfigError(f"model.weights: {path} is not a JSON object. Copy it again") from None
