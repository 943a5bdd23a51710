"""Adapters inside a frozen transformer block. Before training, each leaves its block as it is.

Of SAM-Med2D and Med-SA only the 2D adapters are taken. They were checked against public copies of
the first's adapter code, and against MedicineToken/Medical-SAM-Adapter. Sites average each factor
of a LoRA by itself.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from secure_fl.config.model import ModelConfig
from secure_fl.models.adapters import BOTTLENECK_WIDTH, make_adapter
from secure_fl.models.trunks import PatchGrid, Trunk, as_map

_LORA_RANK = 5
_MED_SA_SCALE = 0.5


class BlockAdapter(nn.Module):
    """Runs the two halves of one block. This base class changes neither, and has no weights."""

    changes_attention = False
    """Where this is false, the first adapted block's attention can be cached too."""

    def attend(self, trunk: Trunk, block: int, tokens: Tensor, grid: PatchGrid) -> Tensor:
        return tokens + trunk.attend(block, tokens, grid)

    def feed(self, trunk: Trunk, block: int, tokens: Tensor, grid: PatchGrid) -> Tensor:
        return tokens + trunk.feed(block, tokens)[1]


class _BesideMlp(BlockAdapter):
    """Adds its own output, from what the block's MLP reads."""

    def feed(self, trunk: Trunk, block: int, tokens: Tensor, grid: PatchGrid) -> Tensor:
        normed, added = trunk.feed(block, tokens)
        steered: Tensor = tokens + added + self(normed, grid)
        return steered


class _Bottleneck(_BesideMlp):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, width)
        self.up = nn.Linear(width, channels)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        added: Tensor = self.up(F.gelu(self.down(tokens.contiguous())))
        return added


class _OnPatches(_BesideMlp):
    """A convolutional adapter on the grid of patches. The class token passes by."""

    def __init__(self, config: ModelConfig, channels: int) -> None:
        super().__init__()
        self.adapter = make_adapter(config, channels)

    def forward(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        added = self.adapter.branch(as_map(tokens, grid)).flatten(2).transpose(1, 2)
        return F.pad(added, (0, 0, tokens.shape[1] - added.shape[1], 0))


class _MedSa(_BesideMlp):
    """Med-SA's two bottlenecks: one on attention's output, with a skip, and one beside the MLP."""

    changes_attention = True

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.attention = _Bottleneck(channels, width)
        self.mlp = _Bottleneck(channels, width)

    def attend(self, trunk: Trunk, block: int, tokens: Tensor, grid: PatchGrid) -> Tensor:
        added = trunk.attend(block, tokens, grid)
        steered: Tensor = tokens + added + self.attention(added, grid)
        return steered

    def forward(self, tokens: Tensor, grid: PatchGrid) -> Tensor:
        added: Tensor = _MED_SA_SCALE * self.mlp(tokens, grid)
        return added


class _LowRank(nn.Module):
    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        self.down = nn.Linear(channels, rank, bias=False)
        self.up = nn.Linear(rank, channels, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        added: Tensor = self.up(self.down(tokens))
        return added


class _Lora(BlockAdapter):
    """A change of low rank to the query and value projections."""

    changes_attention = True

    def __init__(self, channels: int, rank: int) -> None:
        super().__init__()
        self.query = _LowRank(channels, rank)
        self.value = _LowRank(channels, rank)

    def attend(self, trunk: Trunk, block: int, tokens: Tensor, grid: PatchGrid) -> Tensor:
        return tokens + trunk.attend(block, tokens, grid, (self.query, self.value))


def make_block_adapter(config: ModelConfig, channels: int) -> BlockAdapter:
    width = config.adapter_width
    match config.adapter:
        case "bottleneck":
            return _Bottleneck(channels, width or BOTTLENECK_WIDTH)
        case "sam_med2d":
            return _OnPatches(config, channels)
        case "med_sa":
            return _MedSa(channels, width or max(1, channels // 4))
        case "lora":
            return _Lora(channels, width or _LORA_RANK)
