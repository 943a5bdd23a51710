"""From a study's `task` setting to its `Task`."""

from secure_fl.config.outputs import TaskName
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.tasks.base import Task
from secure_fl.tasks.classification import Classification
from secure_fl.tasks.multilabel import Multilabel
from secure_fl.tasks.segmentation import RegionSegmentation, Segmentation

TASKS: dict[TaskName, type[Task]] = {
    "segmentation": Segmentation,
    "classification": Classification,
    "multilabel": Multilabel,
}


def task_of(config: StudyConfig, site: SiteConfig | None = None) -> Task:
    """The study's task. Pass the site wherever its labels are learnt from or scored."""
    return (RegionSegmentation if config.regions else TASKS[config.task])(config, site)
