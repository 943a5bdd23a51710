"""How a site reads its data, builds its learner and ends a study."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.data.samples import SiteData
from secure_fl.data.site import read_site
from secure_fl.evaluation.scores import Evaluation
from secure_fl.jobs.finish import finish
from secure_fl.training.learner import Learner


@dataclass(frozen=True)
class Workshop:
    """The defaults are a real site's. A simulation or a benchmark may replace any of them."""

    load: Callable[[StudyConfig, SiteConfig, Path], SiteData] = read_site
    """Reads the site's data. The path is its home, in which nothing is stored yet."""
    learner: Callable[..., Learner] = Learner
    """Called as `Learner` is."""
    finish: Callable[[Learner, Path], Evaluation] = finish
    """Tests the model, and exports it into the folder."""
