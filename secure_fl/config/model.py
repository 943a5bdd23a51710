"""The `model` section."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from secure_fl.config.base import ONE_OR_MORE, Count, Section
from secure_fl.config.code import CODE_NAME

FROM_SCRATCH = ("unet", "segresnet", "dynunet")
BACKBONES = ("resnet18", *FROM_SCRATCH, "dinov2", "sam", "probe")
BUNDLE = "bundle"
_Patterns = Annotated[tuple[str, ...], ONE_OR_MORE]


class ModelConfig(Section):
    """The network that every site starts from."""

    backbone: str = "resnet18"
    """`resnet18`, `unet`, `segresnet`, `dynunet`, `dinov2`, `sam`, `probe`, your own
    `package.module:factory`, or `bundle` for the MONAI bundle in `weights`. Default: `probe` for a
    study with joint DP steps and no `model` section."""
    weights: str | None = None
    """A hub name, folder, checkpoint, MONAI bundle or exported model to start from."""
    encoder: Literal["frozen", "adapted", "trained"] = "frozen"
    """`resnet18`: whether it is frozen, has adapters between its blocks, or is trained.
    Default: `adapted` for segmentation without DP."""
    adapter: Literal["bottleneck", "sam_med2d", "med_sa", "lora"] = "bottleneck"
    """The design of the adapters in a frozen backbone. The last two need `dinov2` or `sam`."""
    adapter_width: Count | None = None
    """Inner channels of each adapter. The default depends on `adapter`."""
    adapter_blocks: Count | None = None
    """`dinov2`, `sam`: how many of the last blocks get adapters."""
    decoder: Literal["pyramid", "detailed", "shallow", "h_sam"] | None = None
    """For `resnet18`, `dinov2` and `sam`. Default: `shallow` if any site has DP, else `detailed`
    for `resnet18` and `pyramid` for the others."""
    width: Count | None = None
    """Channels of the decoder, or of the first level of a network trained from scratch."""
    arguments: dict[str, JsonValue] = Field(default={})
    """Passed to MONAI's constructor (`unet`, `segresnet`, `dynunet`) or to your own factory."""
    head: str | None = None
    """The name of your own model's last linear or convolutional layer, if it is not found."""
    frozen: _Patterns = ()
    """Patterns, such as `encoder.*`, for parameters that are never trained or sent."""
    local: _Patterns = ()
    """Patterns for parameters that each site trains for itself and never sends."""
    shared: _Patterns | None = None
    """Patterns for the parameters that are merged; the rest stay local. Default: all."""

    @property
    def has_decoder(self) -> bool:
        return self.backbone in ("resnet18", "dinov2", "sam")

    @field_validator("backbone")
    @classmethod
    def _is_a_backbone(cls, value: str) -> str:
        if value not in (*BACKBONES, BUNDLE) and not re.fullmatch(CODE_NAME, value):
            raise ValueError(
                f"{value!r} is not a backbone. Choose one of {', '.join(BACKBONES)}, {BUNDLE}, or "
                "name your own as `package.module:factory`"
            )
        return value

    @model_validator(mode="after")
    def _no_idle_setting(self) -> Self:
        if self.backbone == BUNDLE and self.weights is None:
            raise ValueError("`backbone: bundle` needs the bundle's folder. Name it in `weights`")
        own = self.backbone not in BACKBONES
        monai = self.backbone in FROM_SCRATCH
        sized = not own and self.backbone != "probe"
        adapted = sized and (self.weights is not None or not monai) and self.encoder != "trained"
        used = {
            "encoder": self.backbone == "resnet18",
            "adapter": adapted,
            "adapter_width": adapted,
            "adapter_blocks": self.backbone in ("dinov2", "sam"),
            "decoder": self.has_decoder,
            "width": sized,
            "arguments": own or monai,
            "head": own,
        }
        for key, field in type(self).model_fields.items():
            if not used.get(key, True) and getattr(self, key) != field.default:
                case = ""
                if key in ("adapter", "adapter_width") and sized:
                    case = " without `weights`" if monai else " with `encoder: trained`"
                raise ValueError(f"`{key}` has no effect on {self.backbone}{case}. Remove it")
        return self

    @model_validator(mode="after")
    def _parts_fit_the_backbone(self) -> Self:
        if self.adapter in ("med_sa", "lora") and self.backbone not in ("dinov2", "sam"):
            raise ValueError(
                f"`adapter: {self.adapter}` goes into attention, and {self.backbone} has none. "
                "Choose `bottleneck` or `sam_med2d`, or the backbone `dinov2` or `sam`"
            )
        if self.decoder == "h_sam" and self.backbone != "sam":
            raise ValueError(
                "`decoder: h_sam` starts from SAM's mask decoder. Set `backbone: sam`, or choose "
                "another decoder"
            )
        if self.decoder == "h_sam" and self.width:
            raise ValueError("`width` has no effect on `h_sam`, which is as wide as SAM. Remove it")
        return self
