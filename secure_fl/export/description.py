"""What an exported model says of itself. Free of torch, so that an ONNX model can use it too."""

from typing import Any, Literal

from secure_fl.config import exported
from secure_fl.config.base import Count
from secure_fl.config.exported import outside_code
from secure_fl.config.history import History
from secure_fl.config.model import ModelConfig
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.prepare.pipeline import Recipe
from secure_fl.files.records import Versioned

DicomOutput = Literal["seg", "capture"]


class Description(Versioned):
    """What `model.json` holds: every setting in full, and of the data only its files' form."""

    FORMAT = exported.FORMAT

    version: int = FORMAT.version
    written_by: str
    site: str
    recipe: Recipe
    files_an_image: Count
    """Above 1 where the site keeps each channel in its own file."""
    site_channels: tuple[str, ...]
    """What all of the site's cases call their channels, in its order, if `predict` needs that."""
    units: tuple[str, ...]
    """Each channel's unit at the site, such as `HU` or `SUV`. Empty where it is not known."""
    unnamed_channels: Literal["refused", "alphabetical"]
    """How `predict` takes a folder's files, if nothing says which channel each one holds."""
    dicom_output: DicomOutput
    """What `predict` writes for DICOM input, unless told otherwise."""
    model: ModelConfig
    network: dict[str, Any]
    """Whatever else the backbone needs to be rebuilt without its download."""
    weights_sha256: str
    history: History

    @property
    def code(self) -> str | None:
        """What loading this model runs, if that needs the user's trust."""
        return outside_code(self.model, self.network)

    def as_study(self) -> StudyConfig:
        settings = self.recipe.model_dump(exclude={"shift"})
        sites = (SiteConfig(name=self.site, data="."),)
        settings |= {"model": self.model.model_dump(), "sites": sites}
        return StudyConfig.model_validate(settings)
