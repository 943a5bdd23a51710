"""What the commands do, as functions. `secure_fl` exports them; docs/api.md describes them.

Each imports what it needs when it is called, so that none pays for another's libraries.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import TypeAdapter, ValidationError

from secure_fl.config.load import load_config
from secure_fl.config.rehearsal import rehearsed
from secure_fl.config.study import SiteName, StudyConfig
from secure_fl.errors import InputError
from secure_fl.federation.hosting import Hosting
from secure_fl.federation.lines import Lines
from secure_fl.federation.progress import Listener, Notice, ignore
from secure_fl.federation.transport import AGGREGATOR
from secure_fl.network.limits import QUOTA_MEGABYTES
from secure_fl.privacy.budget import spending_notice
from secure_fl.storage.summary import Summary

if TYPE_CHECKING:
    from secure_fl.audit.result import Audit
    from secure_fl.comparison.statistics import Comparison
    from secure_fl.network.addresses import Destination
    from secure_fl.network.approval import PolicyUpdate
    from secure_fl.network.enrolment import Enrolment
    from secure_fl.network.preflight import JoinCheck
    from secure_fl.network.status import Status
    from secure_fl.reports.plan import StudyPlan
    from secure_fl.site.check import Check, SiteCheck

StrPath = str | os.PathLike[str]
Config = StrPath | StudyConfig
Overrides = Mapping[str, object]

DEMO = Path(__file__).parent / "config" / "demo.yaml"


def simulate(
    config: Config | None = None,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    resume: bool = False,
    rehearse: bool = False,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study with every site on this machine; without `config`, the synthetic demo.

    `overrides` changes settings by their dotted keys, as in `{"dp.epsilon": 8}`. `rehearse`
    puts generated images in place of each site's data.
    """
    from secure_fl.actors.engines import simulate_study

    study = _load(DEMO if config is None else config, overrides, rehearse)
    return simulate_study(study, _path(out), resume=resume, listener=_listener(progress))


def run(
    config: Config,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    resume: bool = False,
    rehearse: bool = False,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study on the Ray cluster that this machine belongs to, each site on its own node.

    With `rehearse` the sites train on generated images, and touch neither their data nor ledger.
    """
    from secure_fl.actors.engines import run_study

    study, listener = _load(config, overrides, rehearse), _listener(progress)
    if notice := spending_notice(study):
        listener(Notice(notice))
    return run_study(study, _path(out), resume=resume, listener=listener)


def coordinate(
    config: Config,
    *,
    out: StrPath,
    listen: str,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    resume: bool = False,
    quota: int = QUOTA_MEGABYTES,
    rehearse: bool = False,
    overrides: Overrides | None = None,
    progress: bool | Listener = True,
) -> Summary:
    """Run a study's coordinator at `HOST:PORT`, for sites that `join` it. `quota` is in MB."""
    from secure_fl.network.addresses import open_port
    from secure_fl.network.coordinate import aggregator_host, serve_study

    study, folder, listener = (
        _load(config, overrides, rehearse),
        _path(out).absolute(),
        _log(progress),
    )
    host = _on_engine(study, AGGREGATOR, partial(aggregator_host, folder), listener)
    port = open_port(listen, *(None if f is None else _path(f) for f in (tls_cert, tls_key)))
    with port.socket:
        return serve_study(study, folder, port, host, resume=resume, quota=quota, listener=listener)


def join(
    config: Config,
    *,
    site: str,
    coordinator: str,
    ca: StrPath | None = None,
    new_run: str | None = None,
    rehearse: bool = False,
    overrides: Overrides | None = None,
    progress: bool | Listener = True,
) -> Path:
    """Take part in one run as `site`, dialling out to `coordinator`; return the run's folder."""
    from secure_fl.network.join import serve_site, site_host

    study, listener = _load(config, overrides, rehearse), _log(progress)
    enrolment, destination = _joining(study, site, coordinator, ca, new_run)
    host = _on_engine(study, site, partial(site_host, enrolment), listener)
    return serve_site(enrolment, destination, host, listener)


def check_join(
    config: Config,
    *,
    site: str,
    coordinator: str,
    ca: StrPath | None = None,
    new_run: str | None = None,
    overrides: Overrides | None = None,
    progress: "Callable[[JoinCheck], None] | None" = None,
) -> "list[JoinCheck]":
    """Try all that `join` needs, without joining. Problems are returned, not raised."""
    from secure_fl.network.preflight import run_checks

    checks = []
    for each in run_checks(*_joining(_load(config, overrides), site, coordinator, ca, new_run)):
        checks.append(each)
        (progress or _silent)(each)
    return checks


def status(folder: StrPath) -> "Status":
    """Say where a run stands, from the coordinator's folder or from a site's home."""
    from secure_fl.network.status import read_status

    return read_status(_path(folder))


def approve(
    config: Config,
    *,
    site: str,
    data: StrPath | None = None,
    loosen: bool = False,
    overrides: Overrides | None = None,
    confirm: "Callable[[PolicyUpdate], None] | None" = None,
) -> Path:
    """Fill in a site's policy from a study; return its path. `confirm` may raise to prevent it."""
    from secure_fl.network.approval import propose_update

    update = propose_update(
        _load(config, overrides), site, None if data is None else os.fspath(data)
    )
    (confirm or _silent)(update)
    update.write(loosen)
    return update.path


def deploy_local(
    config: Config | None = None,
    *,
    out: StrPath,
    overrides: Overrides | None = None,
    progress: bool = True,
) -> Summary:
    """Run `coordinate` and every site's `join` on this machine, each as a process of its own."""
    from secure_fl.network.local import CoordinatorEcho, deploy

    study = _load(DEMO if config is None else config, overrides)
    return deploy(study, _path(out).absolute(), CoordinatorEcho() if progress else _silent)


def init(
    *data: StrPath,
    out: StrPath = "study.yaml",
    task: Literal["segmentation", "classification", "multilabel"] | None = None,
    dims: Literal[2, 3] | None = None,
    image: str | Sequence[str] = (),
    label: str | Sequence[str] = (),
    patient: str | Sequence[str] = (),
    flips: Literal["none", "left-right", "all"] | None = None,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """Write a starting configuration with a site for each folder or manifest; return its path.

    The keywords are the command's flags. Where the data leaves one open, the error names it.
    `progress` is given the notes that the command prints, which may name files and patients.
    """
    from secure_fl.data.starter import Answers, write_starter

    if not data:
        raise InputError("no data was named. Give a folder or a manifest for each site.")
    target = _path(out) / "study.yaml" if _path(out).is_dir() else _path(out)
    answers = Answers(task, dims, _several(image), _several(label), _several(patient), flips)
    return write_starter([_path(each) for each in data], target, answers, progress or _silent)


def check(
    config: Config,
    *,
    out: StrPath | None = None,
    sites: Sequence[str] = (),
    overrides: Overrides | None = None,
    data_only: bool = False,
    progress: "Callable[[SiteCheck], None] | None" = None,
) -> "Check":
    """Look for all that would stop a study. Problems are returned, not raised."""
    from secure_fl.site.check import check_study
    from secure_fl.storage.home import site_home

    study, sheets = _load(config, overrides), None if out is None else _path(out)
    return check_study(
        study,
        site_home,
        sites=_several(sites),
        out=sheets,
        model=not data_only,
        listener=progress or _silent,
    )


def plan(config: Config, *, out: StrPath, overrides: Overrides | None = None) -> "StudyPlan":
    """Write the document by which a study is approved into `out`. It reads no data."""
    from secure_fl.reports import plan as plan_module

    return plan_module.plan(_load(config, overrides), _path(out))


# Not `audit`: importing the subpackage of that name would replace the function.
def audit_run(
    folder: StrPath,
    *,
    out: StrPath | None = None,
    extracts: StrPath | Sequence[StrPath] = (),
    plan: StrPath | None = None,
    leakage: bool = True,
    canaries: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> "Audit":
    """Verify a run's records, and write its audit and report. A failure is returned, not raised."""
    from secure_fl.reports import audit

    several = (extracts,) if isinstance(extracts, str | os.PathLike) else extracts
    return audit.audit(
        _path(folder),
        out=None if out is None else _path(out),
        extracts=[_path(each) for each in several],
        plan=None if plan is None else _path(plan),
        leakage=leakage,
        canaries=canaries,
        progress=progress or _silent,
    )


def make_extract(
    folder: StrPath,
    file: StrPath,
    *,
    leakage: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Path:
    """At a site: sign its journal and ledger into one file that names no patient."""
    from secure_fl.audit.make_extract import make_extract as make

    make(_path(folder), _path(file), leakage=leakage, progress=progress or _silent)
    return _path(file)


def predict(
    model: StrPath,
    *images: StrPath,
    out: StrPath,
    device: str = "auto",
    overwrite: bool = False,
    dicom: Literal["seg", "capture"] | None = None,
) -> list[Path]:
    """Apply an exported model to files or folders of images; return the files written."""
    from secure_fl.export.predict import load_model

    loaded = load_model(_path(model), device)
    return loaded.predict_files(map(_path, images), _path(out), overwrite=overwrite, dicom=dicom)


def evaluate(
    model: StrPath,
    data: StrPath,
    *,
    out: StrPath,
    settings: Overrides | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Callable[[str], None] | None = None,
) -> dict[str, Any]:
    """Score an exported model on every case in `data`; return the summary of evaluation.json.

    `settings` are those of a site, such as `label_map`. `progress` is given the data's warnings.
    """
    from secure_fl.site.outside import evaluate_exported

    return evaluate_exported(
        _path(model),
        _path(data),
        _path(out),
        settings=settings or {},
        device=device,
        overwrite=overwrite,
        warn=progress or _silent,
    ).summary()


def compare(
    config: Config,
    *,
    out: StrPath,
    methods: Sequence[str] = (),
    seeds: int = 5,
    split: Literal["val", "test"] = "test",
    cohort_sizes: Sequence[int | Literal["all"]] = (),
    faults: Sequence[str] = (),
    faulty: Sequence[int] = (),
    placements: Sequence[Literal["packed", "spread"]] = ("packed",),
    against: Sequence[str] = (),
    overrides: Overrides | None = None,
    progress: bool = True,
) -> "Comparison":
    """Run methods over several seeds on the same splits. Runs already in `out` are kept."""
    from secure_fl.comparison import compare as compare_module

    return compare_module.compare(
        _load(config, overrides),
        _path(out),
        methods=_several(methods),
        seeds=seeds,
        split=split,
        cohort_sizes=cohort_sizes,
        faults=_several(faults),
        faulty=faulty,
        placements=placements,
        against=_several(against),
        progress=partial(print, flush=True) if progress else _silent,
    )


def keygen(name: str) -> str:
    """Give a site an identity and a starter policy, unless it has them; return its roster entry."""
    from secure_fl.storage.home import IDENTITY, create_identity, load_identity, site_home
    from secure_fl.storage.policy import write_policy_template

    try:
        TypeAdapter(SiteName).validate_python(name)
    except ValidationError:
        raise InputError(
            f"{name!r} cannot name a site. Use up to 63 letters, digits, `-` and `_`, beginning "
            "with a letter or a digit."
        ) from None
    folder = site_home(name)
    if not (folder / IDENTITY).exists():
        create_identity(folder)
    public = str(load_identity(folder).public)
    write_policy_template(folder, name, public)
    return f"{name}: {public}"


def _load(config: Config, overrides: Overrides | None, rehearse: bool = False) -> StudyConfig:
    """Read a study's file. The commands pass a study that they have read already."""
    if not isinstance(config, StudyConfig):
        config = load_config(_path(config), _settings(overrides))
    elif overrides:
        raise InputError("overrides: apply to a file. Give the path of the configuration.")
    return rehearsed(config) if rehearse else config


def _joining(
    study: StudyConfig, site: str, coordinator: str, ca: StrPath | None, new_run: str | None
) -> "tuple[Enrolment, Destination]":
    from secure_fl.network.addresses import Destination
    from secure_fl.network.enrolment import Enrolment
    from secure_fl.network.keys import home_of

    destination = Destination(coordinator, None if ca is None else _path(ca))
    return Enrolment(site, study, home_of(study, site), new_run), destination


@contextlib.contextmanager
def _on_engine(
    study: StudyConfig, party: str, make_host: Callable[..., Hosting], listener: Listener
) -> Iterator[Hosting]:
    """Host one party in this process, or in an actor on the organisation's own Ray."""
    if study.engine == "in_process":
        with contextlib.closing(make_host(own_process=False)) as host:
            yield host
        return
    from secure_fl.actors.single import actor_host

    with actor_host(study, party, partial(make_host, own_process=True), listener) as host:
        yield host


def _log(progress: bool | Listener) -> Listener:
    from secure_fl.network.words import plain_log

    return plain_log() if progress is True else _listener(progress)


def _listener(progress: bool | Listener) -> Listener:
    if callable(progress):
        return progress
    return Lines() if progress else ignore


def _silent(_: object) -> None:
    pass


def _settings(overrides: Overrides | None) -> list[str]:
    return [
        f"{key}={json.dumps(value, default=_plain)}" for key, value in (overrides or {}).items()
    ]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise InputError(f"overrides: a setting cannot be a {type(value).__name__}. Use plain values.")


def _several(names: Sequence[str]) -> Sequence[str]:
    """Treat a single string as one name, not as a sequence of letters."""
    return (names,) if isinstance(names, str) else names


def _path(path: StrPath) -> Path:
    return Path(path).expanduser()
