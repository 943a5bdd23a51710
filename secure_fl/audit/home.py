"""What a site's home shows besides one run: its other runs, and the jobs that it refused."""

from collections.abc import Iterator, Sequence

from secure_fl.audit.cautions import Cautions
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.log import Log
from secure_fl.audit.old_release import why_void
from secure_fl.audit.result import Audit, Finding, HomeAudit, RefusedJobs, RunOfHome
from secure_fl.audit.spending import rounds_trained, uses_dp
from secure_fl.audit.words import count, listed
from secure_fl.federation.events import JobRefused
from secure_fl.federation.meanings import MEANINGS

# Fewer jobs that fail on the data are taken for honest mistakes.
_PROBES = 3


def run_of_home(name: str, audit: Audit) -> RunOfHome:
    """Summarise a site's audit of the run in its folder `name`."""
    study, (site,) = audit.study, audit.sites.values()
    return RunOfHome(
        run=name,
        title=study.about.title if study else None,
        began=study.began if study else None,
        rounds_completed=study.rounds_completed if study else 0,
        bytes_sent=site.bytes_sent,
        dp=site.dp,
        epsilon=site.spending.epsilon if site.spending else None,
        verdict=audit.verdict,
        findings=audit.findings,
    )


def home_audit(evidence: Evidence, earlier: Sequence[RunOfHome]) -> HomeAudit | None:
    """Return None unless a real site's home, or a run inside it, is audited."""
    if not (home := evidence.home):
        return None
    charged = dict.fromkeys(entry.run for entry in home.ledger.entries) if home.ledger else {}
    return HomeAudit(
        site=home.name,
        all_runs=evidence.whole_home,
        earlier_runs=tuple(earlier),
        runs_without_dp=tuple(name for name, log in home.runs.items() if is_unbounded(log)),
        runs_without_records=tuple(run for run in charged if run not in home.runs),
        refused=tuple(_refused(home.refusals)),
        separate_datasets=home.separate,
    )


def _refused(refusals: Sequence[JobRefused]) -> Iterator[RefusedJobs]:
    reasons: dict[str, str] = {code: meaning.text for code, meaning in MEANINGS.items()}
    for code in dict.fromkeys(job.code for job in refusals):
        jobs = [job for job in refusals if job.code == code]
        yield RefusedJobs(
            code=code,
            # The first sentence is the cause. The rest is advice for the job's author.
            reason=reasons.get(code, "").format(device="such").split(". ")[0].rstrip("."),
            jobs=len(jobs),
            configurations=len({job.digest for job in jobs}),
            first=jobs[0].time.isoformat(timespec="seconds"),
            last=jobs[-1].time.isoformat(timespec="seconds"),
        )


def is_unbounded(log: Log) -> bool:
    """Whether the site trained in this run with no guarantee."""
    if not (log.sound and rounds_trained(log)):
        return False
    config = log.pinned.config
    trains = log.name not in config.testers
    return trains and (not uses_dp(log) or why_void(log, log.name) is not None)


def earlier_findings(home: HomeAudit | None, told: Sequence[Finding]) -> Iterator[Finding]:
    """Yield the earlier runs' findings, each once, except warnings that were `told` already."""
    runs: dict[Finding, list[str]] = {}
    for run in home.earlier_runs if home else ():
        for finding in run.findings:
            if finding.level == "failure" or finding not in told:
                runs.setdefault(finding, []).append(run.run)
    for finding, names in runs.items():
        where = f"run {names[0]}" if len(names) == 1 else count(len(names), "earlier run")
        yield finding.model_copy(update={"text": f"In {where}: {finding.text}"})


def home_cautions(home: HomeAudit | None) -> Cautions:
    if home and home.refused:
        jobs, codes = sum(each.jobs for each in home.refused), (each.code for each in home.refused)
        text = f"{home.site} has refused {count(jobs, 'job')}, with the code {listed(codes, 4)}."
        if tried := [each.configurations for each in home.refused if each.code == "data"]:
            text += (
                f" {tried[0]:,} different configurations failed on its data: someone may have been "
                "probing its labels."
            ) * (tried[0] >= _PROBES)
        yield "refused_jobs", text
    if home and home.separate_datasets:
        yield (
            "separate_datasets",
            f"{home.site} has declared that some datasets share no patient with its others: "
            f"{listed(home.separate_datasets, 4)}. Each has its own ledger and runs in separate/, "
            "and this audit covers one ledger. A patient who is under two ledgers can lose more "
            "privacy than either shows.",
        )
    if home and home.all_runs and (lost := home.runs_without_records):
        yield (
            "missing_runs",
            f"The ledger holds charges of {count(len(lost), 'run')} whose records are gone "
            f"({listed(lost, 4)}). Epsilon counts them, but nothing shows what they sent.",
        )
