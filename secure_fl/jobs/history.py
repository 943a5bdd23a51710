"""The entry that a run adds to the history of the models that it exports."""

from pathlib import Path

from secure_fl.config.history import LABELS_DISAGREE, PastStudy, Rounds, past_study
from secure_fl.config.study import SiteConfig, StudyConfig
from secure_fl.federation.course import cause_of_end
from secure_fl.federation.pinned import Pinned
from secure_fl.federation.recorder import typed
from secure_fl.storage.chain import JOURNAL
from secure_fl.storage.finding import read_finding
from secure_fl.storage.journal import journal_key, read_journal
from secure_fl.storage.metrics import read_metrics


def own_study(config: StudyConfig, site: SiteConfig, folder: Path, kept: int | None) -> PastStudy:
    """From the site's own records in `folder`, so sites that an amendment dropped are included."""
    entries = read_journal(folder, journal_key(folder)) if (folder / JOURNAL).exists() else ()
    lines = [typed(entry) for entry in entries if entry.event not in ("sent", "received")]
    played = read_metrics(folder)
    last = played[-1].round if played else 0
    rounds = Rounds(
        planned=config.rounds,
        last=last,
        trained=sum(not each.rollback for each in played) if site.trains else 0,
        merged=sum(any(verdict.accepted for verdict in each.decisions) for each in played),
        kept=kept,
        ended_early_by=cause_of_end(lines, last) if last < config.rounds else None,
    )
    versions = [*(line.config for line in lines if isinstance(line, Pinned)), config]
    everyone = dict.fromkeys(name for each in versions for name in each.site_names)
    study = past_study(versions, everyone if config.merge_rule.uploads else [site.name], rounds)
    # The finding has no noise, so it is kept out of a model that DP covers.
    return study if config.dp_at(site.name) else with_finding(study, folder)


def with_finding(study: PastStudy, folder: Path) -> PastStudy:
    finding = read_finding(folder)
    found = (LABELS_DISAGREE,) if finding and finding.disagrees else ()
    return study.model_copy(update={"findings": found})


def global_study(config: StudyConfig, round_: int) -> PastStudy:
    """From only what every site knows. One that joined late has not heard of those that left."""
    rounds = Rounds(
        planned=config.rounds,
        last=round_,
        trained=None,
        merged=None,
        kept=None,
        ended_early_by=None,
    )
    return past_study([config], config.site_names, rounds)
