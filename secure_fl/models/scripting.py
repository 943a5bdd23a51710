"""What `torch.jit.script` compiles in place of a network: a trace of it, for inference.

TorchScript cannot compile the networks' Python. Each has one image size, though, and no branch on
an image's values, so a trace holds all that it does.
"""

import warnings
from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.jit._trace import TracerWarning


class Traced(nn.Module):
    def __init__(self, network: nn.Module, shape: Sequence[int], *, built_in: bool) -> None:
        super().__init__()
        network, self.shape = deepcopy(network).eval(), list(shape)
        noise = torch.rand(5, *shape, generator=torch.Generator().manual_seed(0))
        images = noise.to(next(network.parameters()).device)
        with warnings.catch_warnings(), torch.no_grad():
            if built_in:  # They warn of comparisons of sizes, which `forward` holds fixed.
                warnings.simplefilter("ignore", TracerWarning)
            self.network = torch.jit.trace(network, images[:2], check_trace=False)
            # A number of images that was recorded as a constant would show here.
            found, expected = self.network(images[2:]), network(images[2:])
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)

    def forward(self, images: Tensor) -> Tensor:
        if list(images.shape[1:]) != self.shape:
            raise ValueError(f"This model takes a batch of images of shape {self.shape}")
        logits: Tensor = self.network(images)
        return logits
