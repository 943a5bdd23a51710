"""H-SAM's readout: SAM's mask decoder, then a second one that the first one's mask guides.

The source is the abstract (Cheng et al., CVPR 2024) and the 224-pixel code in Cccccczh404/H-SAM.
The loss is 0.9 Dice + 0.1 cross-entropy on each stage, and the prediction is their mean. This
departs from that code as follows.
- The second stage's share of the loss stays at 2/3, and does not grow from 0.6.
- Dice is plain and for each image, as DP needs. Both stages are scored at full size.
- Class-balanced noise follows the image's first mask, not the batch's labels. The image embedding
  gets no noise.
- The gate on the embedding is a sigmoid: a softmax over one channel is always 1.
- Attention runs in SAM's own order, and there is no IoU token.
- SAM's own decoder weights learn at a tenth of the rate, and there is no warm-up.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.history import USUAL_WEIGHTS
from secure_fl.config.outputs import Outputs
from secure_fl.errors import ConfigError
from secure_fl.models.decoder import resize
from secure_fl.models.trunks import as_map, read_json
from secure_fl.models.two_way import Attention, Mlp, Shape, TwoWayTransformer
from secure_fl.models.weights import fill, weights_file

# The gate reads a mask as one vector, so it has a grid of its own: that of a 224-pixel image.
_GATE_GRID = (14, 14)
_GATE_HEADS = 7
_GATE_DROPOUT = 0.1
_RAREST_NOISE = 0.35
_WHOLE_SAM = f"Give a whole SAM in `model.weights`, such as {USUAL_WEIGHTS['sam']}"


class _ClassMasks(nn.Module):
    """Each class has an MLP, which turns its token into the weights of a 1x1 convolution."""

    def __init__(self, classes: int, width: int, channels: int, depth: int) -> None:
        super().__init__()
        # One group a class: the names of the weights then do not depend on the classes.
        self.layers = nn.ModuleList(
            nn.Conv1d(classes * before, classes * after, 1, groups=classes)
            for before, after in pairwise([*[width] * depth, channels])
        )

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        x = self.layers[0](tokens.reshape(tokens.shape[0], -1, 1))
        for layer in self.layers[1:]:
            x = layer(F.relu(x))
        masks = x.reshape(*tokens.shape[:2], -1) @ pixels.flatten(2)
        return torch.unflatten(masks, 2, pixels.shape[2:])


def _doubling(before: int, after: int) -> nn.Module:
    return nn.ConvTranspose2d(before, after, 2, stride=2)


def _normed(norm: nn.Module, x: Tensor) -> Tensor:
    """Normalise each pixel's channels, then GELU."""
    return F.gelu(norm(x.movedim(1, -1).contiguous())).movedim(-1, 1).contiguous()


class _Stage(nn.Module):
    """SAM's mask decoder with one token a class, under the names that transformers gives it."""

    def __init__(self, shape: Shape, classes: int, *, guided: bool) -> None:
        super().__init__()
        width = shape.hidden_size
        self.class_tokens = nn.Embedding(classes, width)
        self.transformer = TwoWayTransformer(shape, guided=guided)
        self.upscale_conv1 = _doubling(width, width // 4)
        self.upscale_layer_norm = nn.LayerNorm(width // 4, eps=1e-6)
        self.upscale_conv2 = _doubling(width // 4, width // 8)

    def forward(
        self, image: Tensor, places: Tensor, prior: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the classes' tokens, the map of patches, and that map four times as fine."""
        start = _for_each_image(self.class_tokens, image)
        tokens, patches = self.transformer(start, image.flatten(2).mT.contiguous(), places, prior)
        coarse = as_map(patches, (image.shape[2], image.shape[3]))
        fine = self.upscale_conv2(_normed(self.upscale_layer_norm, self.upscale_conv1(coarse)))
        return tokens, coarse, F.gelu(fine)


def _counted(count: int, like: Tensor) -> Tensor:
    """`arange` on the device of `like`, in a way that a trace does not tie to that device."""
    return like.new_ones(count).long().cumsum(0) - 1


def _for_each_image(table: nn.Embedding, images: Tensor) -> Tensor:
    """All rows, looked up once an image, so that each image has a gradient of its own."""
    found: Tensor = table(_counted(table.num_embeddings, images).repeat(images.shape[0], 1))
    return found


class _BalancedDropout(nn.Module):
    """Dropout, and noise that is strongest where the prior finds a class rare in its image."""

    def forward(self, masks: Tensor, prior: Tensor) -> Tensor:
        if not self.training:
            return masks
        rarity = (prior * (1 - prior.mean((2, 3), keepdim=True))).sum(1, keepdim=True).detach()
        return F.dropout(masks, _GATE_DROPOUT) + _RAREST_NOISE * rarity * torch.randn_like(masks)


class _Gate(nn.Module):
    """Self-attention among the classes' masks, which gives each patch a weight from 0 to 1."""

    def __init__(self, classes: int, hidden: int) -> None:
        super().__init__()
        width = math.prod(_GATE_GRID)
        self.dropout = _BalancedDropout()
        self.first, self.second = (Attention(width, _GATE_HEADS) for _ in range(2))
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mlp = Mlp(width, hidden)
        self.mix = nn.Conv2d(classes, 1, 1)

    def forward(self, masks: Tensor, prior: Tensor) -> Tensor:
        x = resize(self.dropout(masks, prior), _GATE_GRID).flatten(2).contiguous()
        x = self.norm1(self.first(x, x, x))
        x = self.second(x, x, x)
        x = self.norm2(x + self.mlp(x))
        return resize(self.mix(x.unflatten(2, _GATE_GRID)), masks.shape[2:]).sigmoid()


class _PixelDecoder(nn.Module):
    """From both stages' fine maps to the resolution of the image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        channels = (width // 4, width // 8, width // 16)
        self.convolutions = nn.ModuleList(_doubling(*pair) for pair in pairwise(channels))
        self.norms = nn.ModuleList(nn.LayerNorm(count, eps=1e-6) for count in channels[1:])

    def forward(self, x: Tensor) -> Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = _normed(norm, convolution(x))
        return x


class TwoStageDecoder(nn.Module):
    """Training gets both stages' logits as heads, the second's first. Otherwise, their mean."""

    def __init__(self, shape: Shape, outputs: Outputs, size: Sequence[int]) -> None:
        super().__init__()
        width, classes = shape.hidden_size, len(outputs)
        self.size, self.exclusive = tuple(size), outputs.exclusive
        self.frequencies = nn.Parameter(torch.randn(2, width // 2), requires_grad=False)
        self.no_prompt = nn.Embedding(1, width)
        self.first = _Stage(shape, classes, guided=False)
        self.first_head = _ClassMasks(classes, width, width // 8, depth=3)
        self.gate = _Gate(classes, shape.mlp_dim)
        self.second = _Stage(shape, classes, guided=True)
        self.pixels = _PixelDecoder(width)
        self.head = _ClassMasks(classes, width, width // 16, depth=5)

    def forward(self, image: Tensor) -> Tensor:
        image = image + _for_each_image(self.no_prompt, image).mT.unsqueeze(3)
        grid = image.shape[2:]
        places = self._places(grid)
        tokens, coarse, fine = self.first(image, places)
        first = self.first_head(fine, tokens)
        prior = resize(first, grid)
        prior = prior.softmax(1) if self.exclusive else prior.sigmoid()
        masks = (tokens @ coarse.flatten(2)).unflatten(2, grid) / math.sqrt(tokens.shape[2])
        gated = image * (1 + self.gate(masks, prior))
        tokens, _, finer = self.second(gated, places, prior.flatten(2))
        second = self.head(self.pixels(torch.cat([finer, fine], 1)), tokens)
        both = torch.stack([resize(second, self.size), resize(first, self.size)], 1)
        return both if self.training else both.mean(1)

    def _places(self, grid: Sequence[int]) -> Tensor:
        """(patches, channels): SAM's Fourier features of each patch's centre."""
        across, down = self.frequencies
        rows, columns = ((2 * _counted(n, down) + 1) / n - 1 for n in grid)
        angles = 2 * math.pi * (rows.view(-1, 1, 1) * down + columns.view(-1, 1) * across)
        return torch.cat([angles.sin(), angles.cos()], 2).flatten(0, 1)

    def by_class(self) -> list[nn.Module]:
        """The layers that have weights for each class."""
        tokens = (self.first.class_tokens, self.second.class_tokens)
        return [*tokens, self.first_head, self.gate.mix, self.head]

    def from_sam(self) -> dict[str, nn.Parameter]:
        """The parameters that start as SAM's, by their names in its file."""
        return {
            "shared_image_embedding.positional_embedding": self.frequencies,
            "prompt_encoder.no_mask_embed.weight": self.get_parameter("no_prompt.weight"),
            **{
                name: parameter
                for name, parameter in self.first.named_parameters("mask_decoder")
                if "class_tokens" not in name
            },
        }

    def load_sam(self, weights: str) -> None:
        theirs = self.from_sam()
        ours = {parameter: name for name, parameter in self.named_parameters()}
        with safe_open(weights_file(weights), "pt") as file:
            stored = theirs.keys() & file.keys()
            tensors = {ours[theirs[name]]: file.get_tensor(name).float() for name in stored}
        fresh = set(ours.values()) - {ours[parameter] for parameter in theirs.values()}
        fill(self, tensors, weights, _WHOLE_SAM, optional=fresh)


def read_shape(weights: str) -> Mapping[str, Any]:
    """The arguments of `Shape` for the SAM in `weights`."""
    config = read_json(weights, "config.json")
    if config.get("model_type") != "sam":
        raise ConfigError(
            f"model.decoder: `h_sam` starts from SAM's mask decoder, but {weights} holds only the "
            f"image encoder. {_WHOLE_SAM}"
        )
    given = config.get("mask_decoder_config") or {}
    return {field.name: given.get(field.name, field.default) for field in fields(Shape)}
