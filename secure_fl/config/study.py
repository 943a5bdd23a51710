"""The configuration of a whole study."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from secure_fl.config.about import AboutConfig
from secure_fl.config.agreed import PHANTOM, WITHHELD, SiteName
from secure_fl.config.base import ONE_OR_MORE, Count, Section
from secure_fl.config.cluster import ResourcesConfig
from secure_fl.config.cohorts import Cohorts, apart
from secure_fl.config.data import PreprocessingConfig, check_channel_names
from secure_fl.config.dp import DpConfig
from secure_fl.config.evaluation import EvaluationConfig
from secure_fl.config.grouping import check_cohorts, in_order
from secure_fl.config.hashed import hash_of, hashed_settings
from secure_fl.config.joint import check_dp, dependent_defaults, obstacle
from secure_fl.config.layout import LayoutConfig
from secure_fl.config.learning import Fault, FcaConfig, GuardConfig, MergeName, TrainingConfig
from secure_fl.config.model import ModelConfig
from secure_fl.config.outputs import Outputs, Regions, TaskName, outputs_of
from secure_fl.config.planning import PlanningConfig
from secure_fl.config.probe import probe_defaults
from secure_fl.config.results import ResultsConfig, check_results, scope_of
from secure_fl.config.roles import check_global_model, check_labels, check_roles
from secure_fl.config.runtime import DeadlinesConfig, QuantisationConfig
from secure_fl.config.scope import Scope
from secure_fl.merge.table import MergeRule, rule_named


class SiteConfig(Section):
    """One hospital."""

    name: SiteName
    """Letters, digits, `-` and `_`."""
    data: Annotated[str, Field(min_length=1)] = WITHHELD
    """A manifest or a folder, relative to this file; `phantom:N` generates synthetic images. A
    hospital names its own when it approves the study, so only a simulation needs this."""
    key: str | None = None
    """Its public key, from `secure-fl keygen`. A simulation needs none."""
    layout: LayoutConfig | None = None
    """Where in `data` the images and labels are."""
    part: str | None = None
    """`2/3` takes the second third of the patients."""
    label_map: dict[int | str, str] | None = None
    """From this site's mask values or labels to names in `classes`. `'*'` takes all others."""
    ignore_values: Annotated[tuple[int | str, ...], ONE_OR_MORE] = ()
    """Mask values, or values in a finding's column, that count in no loss or score."""
    annotates: Annotated[tuple[str, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    """The only classes or regions that this site labels. It learns the others from its peers."""
    role: Literal["train_and_test", "train_only", "test_only"] = "train_and_test"
    """`train_only` trains on all its patients. `test_only` tests on all, and sends no update."""
    dp: DpConfig | None = None
    """Replaces the study's `dp` at this site."""
    resources: ResourcesConfig | None = None
    """Replaces the study's `resources` at this site."""
    shift: Literal["invert", "blur", "low_contrast", "noise"] | None = None
    """Simulation only: a change to all of this site's images."""
    fault: Fault | None = None
    """Simulation only: a malfunction. Its `kind` alone will do."""

    @property
    def is_phantom(self) -> bool:
        return self.data.startswith(PHANTOM)

    @property
    def trains(self) -> bool:
        return self.role != "test_only"

    @property
    def tests(self) -> bool:
        return self.role != "train_only"

    @field_validator("fault", mode="before")
    @classmethod
    def _bare_kind(cls, value: object) -> object:
        return {"kind": value} if isinstance(value, str) else value

    @field_validator("key")
    @classmethod
    def _is_a_key(cls, value: str | None) -> str | None:
        # The text is never quoted back: it may be a secret key, pasted by mistake.
        if value is not None and not re.fullmatch("ed25519:[0-9a-fA-F]{64}", value.strip()):
            raise ValueError(
                "is not a public key. Copy what `secure-fl keygen` prints after the site's name: "
                "`ed25519:` and 64 hexadecimal digits"
            )
        return value and value.strip().lower()

    @field_validator("part")
    @classmethod
    def _is_a_part(cls, value: str | None) -> str | None:
        if value is None:
            return None
        index, _, count = (piece.strip() for piece in value.partition("/"))
        if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
            raise ValueError(f"{value!r} is not a part. Write `2/3` for the second of three")
        return f"{int(index)}/{int(count)}"


class StudyConfig(Section):
    """A study's settings."""

    version: Annotated[Literal[1, 2], AfterValidator(lambda _: 2)] = Field(default=2, exclude=True)
    """Has no effect, and can be left out."""
    about: AboutConfig = AboutConfig()
    task: TaskName = "segmentation"
    """What the model predicts for an image: a mask, one class, or any number of classes."""
    classes: Annotated[tuple[str, ...], Field(min_length=2, max_length=255)]
    """Class names; for segmentation the first is the background."""
    regions: Regions | None = None
    """Segmentation outputs that may overlap, each a list of classes: `{whole: [rim, core]}`."""
    image_size: Annotated[tuple[Count, ...], Field(max_length=3)] = ()
    """The network's input in pixels: height and width, or three axes. Without it, the study begins
    with a survey, and plans what it leaves out."""
    planning: PlanningConfig = PlanningConfig()
    channels: Count | None = None
    """Input channels. Default: as many as `channel_names` or windows, if there are several; else 3
    in 2D (grey is repeated) and 1 in 3D."""
    channel_names: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """What each channel shows, as `[CT, PET]`. Files are matched to these names."""
    preprocessing: PreprocessingConfig = PreprocessingConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    sites: Annotated[tuple[SiteConfig, ...], Field(min_length=1)]
    """The hospitals, each a section with the keys under `sites`."""
    rounds: Annotated[int, Field(ge=0)] = 20
    """Rounds of training and merging. With 0 the study only evaluates, and needs `results`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes initial weights, and in a simulation batches and augmentation. Never keys or DP."""
    cohort_size: Count | Literal["all"] = 3
    """Sites whose updates are summed together. A faulty or absent site spoils its whole sum."""
    cohorts: Cohorts | None = None
    """Lists of site names, in place of `cohort_size`."""
    allow_peer_visibility: bool = False
    """Allows cohorts of 1 or 2, in which sites see each other's updates."""
    absence: Literal["wait", "continue"] = "wait"
    """With a member missing, a cohort has no sum (`wait`), or sums the rest if policies allow."""
    merge: MergeName = "fca_smooth"
    """How a site merges the cohort means that it accepts. `none` trains alone."""
    fca: FcaConfig = FcaConfig()
    screening: Literal["guarded", "ntk", "none"] = "guarded"
    """How a site decides which cohort means to accept."""
    guard: GuardConfig = GuardConfig()
    second_opinion: bool = True
    """Each site checks its labels against its peers' model, and stands aside if they are wrong."""
    gamma: Annotated[float, Field(gt=0, le=1)] = 1.0
    """In round r a site moves gamma^(r - 1) of the way to the merged model."""
    global_model: bool = False
    """Also export `global/`, a model that is the same at every site."""
    results: ResultsConfig | None = None
    """Pooled scores for the coordinator. Leave out to release none."""
    dp: DpConfig | None = None
    """Leave out for no differential privacy."""
    quantisation: QuantisationConfig = QuantisationConfig()
    rehearsal: bool = False
    """Train on generated images, as `--rehearse` does. No site's data or ledger is touched."""
    engine: Literal["ray", "in_process"] = "ray"
    """Whether sites and aggregator are Ray actors. `run` always uses Ray."""
    deadlines: DeadlinesConfig = DeadlinesConfig()
    resources: ResourcesConfig = ResourcesConfig()
    tensorboard: bool = False
    """Also write each site's metrics for TensorBoard."""

    def model_post_init(self, _: object) -> None:
        """Fill in the defaults that depend on other settings."""
        preprocessing, model, training, fca = (
            self.preprocessing,
            self.model,
            self.training,
            self.fca,
        )
        private = self.dp is not None or any(site.dp for site in self.sites)
        if len(self.image_size) == 3 or preprocessing.patches:
            preprocessing = preprocessing.with_defaults(bits=16)
        if not private:
            fca = fca.with_defaults(tailoring=0.4)
        if not private and self.task == "segmentation":
            training = training.with_defaults(foreground_share=0.5)
            if model.backbone == "resnet18" and self.image_size:
                model = model.with_defaults(encoder="adapted", decoder="detailed")
                training = training.with_defaults(batch_size=2, fewest_steps=16)
            if model.backbone == "dynunet" and self.image_size:
                # A wider layer adds up more steps. The decay keeps weights in an update's range.
                rate = 0.08 / max(model.width or 8, 8)
                training = training.with_defaults(learning_rate=rate, weight_decay=0.05)
            # In 3D, strong changes cost accuracy unless training is long.
            learns_them = len(self.image_size) == 2 or (training.steps or 0) >= 100
            if model.backbone in ("resnet18", "dynunet") and self.image_size and learns_them:
                stronger = training.augmentation.with_defaults(
                    rotation=25.0, zoom=0.25, translation=0.125, gamma=0.5, views=None
                )
                vars(training).update(augmentation=stronger)
        # Not assigned, which would count them as stated.
        vars(self).update(preprocessing=preprocessing, model=model, training=training, fca=fca)
        if self.needs_survey:
            vars(self).update(planning=self.planning.noting(self))
        vars(self).update(probe_defaults(self))
        vars(self).update(dependent_defaults(self))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, names in (("sites", self.site_names), ("classes", self.classes)):
            folded = [name.casefold() for name in names]
            if twice := [name for name in names if folded.count(name.casefold()) > 1]:
                raise ValueError(f"{key}: {twice[0]!r} is listed twice. Give each its own name")
        check_labels(self)
        check_roles(self)
        check_global_model(self)
        check_results(self)
        keys = [site.key for site in self.sites if site.key]
        if len(set(keys)) < len(keys):
            raise ValueError("sites: two have the same `key`. Give each its own")
        size = self._checked_size()
        self.preprocessing.check(self.outputs.per_pixel, size, self.input_channels)
        if channels := self.channel_names:
            windows = len(self.preprocessing.windows)
            check_channel_names(channels, self.input_channels, len(size), windows)
        if any(axis >= len(size) for axis in self.training.augmentation.flip_axes):
            raise ValueError("training.augmentation.flip_axes: a 2D image has axes 0 and 1 only")
        if self.tailoring_rounds and any(map(self.dp_at, self.site_names)):
            raise ValueError("fca.tailoring: would train without DP. Remove it, or remove `dp`")
        key = "cohorts" if self.cohorts else "cohort_size"
        visible = self.allow_peer_visibility or not self.rounds
        check_cohorts(key, self.cohort_members, self.site_names, visible, self.testers)
        check_dp(self)
        return self

    def _checked_size(self) -> tuple[int, ...]:
        """Return `image_size`, or before the survey a small one with the axes that it may have."""
        planning = self.planning
        if len(self.image_size) == 1:
            raise ValueError("image_size: has 1 item(s). Give at least 2, or leave it out")
        if self.needs_survey and planning.plan:
            raise ValueError("planning.plan: is filled in after the survey. Remove it")
        if not self.surveys and planning != PlanningConfig():
            raise ValueError("planning: has no effect with `image_size`. Remove one of the two")
        return self.image_size or (1,) * self._axes

    @property
    def _axes(self) -> int:
        flipped = 3 if 2 in self.training.augmentation.flip_axes else 2
        stated = self.planning.dims or len(self.preprocessing.spacing or ())
        return len(self.image_size) or stated or flipped

    @property
    def needs_survey(self) -> bool:
        """Whether the study has yet to be planned."""
        return not self.image_size

    @property
    def surveys(self) -> bool:
        """Whether the study begins with a survey, be that still to come or done."""
        return self.needs_survey or self.planning.plan is not None

    @property
    def site_names(self) -> tuple[str, ...]:
        return tuple(site.name for site in self.sites)

    @property
    def cohort_members(self) -> Cohorts:
        """A site that only tests hides nobody, so it forms a cohort of its own, after the rest."""
        testers = self.testers
        trainers = [name for name in self.site_names if name not in testers]
        size = len(trainers) if self.cohort_size == "all" else self.cohort_size
        return apart(self.cohorts or (in_order(trainers, size) if trainers else ()), testers)

    @property
    def summed_cohorts(self) -> Cohorts:
        """The cohorts that upload. They come first, so their positions are their numbers."""
        cohorts = self.cohort_members
        return cohorts[: len(cohorts) - len(self.testers)]

    @property
    def testers(self) -> tuple[str, ...]:
        """The sites that only test."""
        return tuple(site.name for site in self.sites if not site.trains)

    @property
    def partial_sites(self) -> tuple[str, ...]:
        """The sites that train, and that label only some of the outputs."""
        annotated = self.outputs.annotated
        trainers = (site for site in self.sites if site.trains and site.annotates)
        return tuple(site.name for site in trainers if annotated(site.annotates) != annotated(None))

    @property
    def code(self) -> tuple[str, ...]:
        """Every `package.module:factory` that the study has sites run."""
        training = self.training
        factories = filter(None, (training.loss, *training.transforms, *training.metrics))
        names = (self.model.backbone, *(each.factory for each in factories))
        return tuple(dict.fromkeys(name for name in names if ":" in name))

    @property
    def joint_steps(self) -> bool:
        """Whether every step of training is a noised secure sum of gradients."""
        return not obstacle(self)

    @property
    def shares_noise(self) -> bool:
        return any(dp.noise == "shared" for site in self.sites if (dp := site.dp or self.dp))

    @property
    def uploads_moments(self) -> bool:
        return self.merge_rule.uploads_moments and not self.joint_steps

    @property
    def merge_rule(self) -> MergeRule:
        return rule_named(self.merge)

    @property
    def scope(self) -> Scope | None:
        """What the sites release at the end, if anything."""
        return scope_of(self) if self.results else None

    @property
    def seeks_opinions(self) -> bool:
        """Whether the sites take a second opinion, which rests on screening and on peers."""
        peers = self.merge_rule.uploads and len(self.sites) - len(self.testers) > 1
        return self.second_opinion and self.screening != "none" and peers

    @property
    def pools_opinions(self) -> bool:
        """Whether they also add figures for it to their sums. DP would not cover those."""
        return self.seeks_opinions and not any(map(self.dp_at, self.site_names))

    @property
    def tailoring_rounds(self) -> int:
        """Rounds that each site trains alone after the last one."""
        share = self.fca.tailoring if self.merge_rule.tailors else 0
        return math.ceil(round(share * self.rounds, 6))

    @property
    def input_channels(self) -> int:
        listed = max(len(self.channel_names or ()), 1)
        listed = listed if listed > 1 else len(self.preprocessing.windows)
        return self.channels or (3 if listed == 1 and self._axes == 2 else listed)

    @property
    def outputs(self) -> Outputs:
        return outputs_of(self.task, self.classes, self.regions)

    def site(self, name: str) -> SiteConfig:
        return self.sites[self.site_names.index(name)]

    def cohort_of(self, name: str) -> tuple[str, ...]:
        return next(members for members in self.cohort_members if name in members)

    def resources_at(self, name: str) -> ResourcesConfig:
        return self.site(name).resources or self.resources

    def dp_at(self, name: str) -> DpConfig | None:
        """How the site trains under DP; None if it trains without, or only tests."""
        return self.dp_for(name) if self.site(name).trains else None

    def dp_for(self, name: str) -> DpConfig | None:
        """What protects the site's patients, even if it only tests."""
        return self.site(name).dp or self.dp

    def dp_charged(self, name: str) -> DpConfig | None:
        """What the site's ledger pays for. One that only tests pays only for `results`."""
        return self.dp_for(name) if self.results else self.dp_at(name)

    def agreed(self) -> dict[str, Any]:
        """Return the settings that shape results and privacy, which the hash covers."""
        return hashed_settings(self.model_dump(mode="json"))

    def digest(self) -> bytes:
        """The hash that sites pin."""
        return hash_of(self.agreed())
