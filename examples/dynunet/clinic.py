from monai.losses import DiceFocalLoss
from monai.networks.nets import DynUNet
from monai.transforms import Compose, RandAdjustContrastd, RandZoomd


def model(in_channels, out_channels):
    sizes = {"kernel_size": [3] * 4, "strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3}
    return DynUNet(2, in_channels, out_channels, filters=[16] * 4, deep_supervision=True, **sizes)


def loss():
    return DiceFocalLoss(to_onehot_y=True, softmax=True)


def transforms():
    zoom = RandZoomd(["image", "label"], prob=0.5, mode=["bilinear", "nearest"])
    return Compose([zoom, RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5))])
