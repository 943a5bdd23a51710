"""Writes a stand-in for your own checkpoint: a DynUNet that finds three kinds of disc."""

import torch
from clinic import loss, model
from monai.data import create_test_image_2d as discs

network = model(1, 4)
optimiser = torch.optim.Adam(network.parameters(), 3e-3)
for _ in range(40):
    image, label = (torch.tensor(x)[None, None] for x in discs(48, 48, 3, 12, num_seg_classes=3))
    optimiser.zero_grad()
    loss()(network(image)[:, 0], label).backward()
    optimiser.step()
torch.save({"state_dict": network.state_dict(), "optimiser": optimiser.state_dict()}, "discs.pt")
