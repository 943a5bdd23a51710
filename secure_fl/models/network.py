"""What training, FCA, screening and DP need of a model."""

from abc import ABC, abstractmethod
from typing import Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from secure_fl.config.history import UNKNOWN, History
from secure_fl.config.model import ModelConfig
from secure_fl.models.scripting import Traced

Features = tuple[Tensor, ...]


class Network(nn.Module, ABC):
    """A model in two stages: a frozen one, whose output can be cached, and the rest.

    Dimension 0 of every input to a trainable layer is the image, as per-sample gradients need.
    """

    kept_local: frozenset[str] = frozenset()
    """Names of trainable parameters that never leave the site."""
    folded: frozenset[str] = frozenset()
    """Names of layers whose rows are windows or tokens, not images. FCA averages them plainly."""

    history: History = UNKNOWN
    """That of the weights that it was built with."""
    input_shape: tuple[int, ...] = ()
    """An image's channels and size."""

    built_as: ModelConfig | None = None
    """After a start from an exported model: the settings that build it without that model."""

    @property
    @abstractmethod
    def head(self) -> nn.Module:
        """The last trainable layer: its first input holds the features that become the logits."""

    def by_class(self) -> list[nn.Module]:
        """The layers that a study with other classes cannot take over."""
        return [self.head]

    def encode(self, images: Tensor) -> Features:
        """Everything that depends on no trainable parameter."""
        return (images,)

    @abstractmethod
    def decode(self, features: Features) -> Tensor:
        """Logits: (images, outputs, *image_size) or (images, outputs).

        In training with deep supervision, a dimension of heads follows that of the images.
        """

    def forward(self, images: Tensor) -> Tensor:
        return self.decode(self.encode(images))

    def __prepare_scriptable__(self) -> nn.Module:
        return Traced(self, self.input_shape, built_in=True)

    def trainable(self) -> dict[str, nn.Parameter]:
        """The parameters that training changes, and that checkpoints hold."""
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def pretrained(self) -> list[nn.Parameter]:
        """Parameters that come from pretraining. Those that are trainable learn more slowly."""
        return []

    def shared(self) -> dict[str, nn.Parameter]:
        """The trainable parameters that enter an update. Buffers never do."""
        return {name: p for name, p in self.trainable().items() if name not in self.kept_local}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if isinstance(module, _BatchNorm) and _is_frozen(module):
                # In training mode it would mix patients and absorb their data.
                module.eval()
        return self


def _is_frozen(layer: nn.Module) -> bool:
    return {p.requires_grad for p in layer.parameters(recurse=False)} == {False}
