"""What the journals show of sites that found their own labels wrong."""

from secure_fl.audit.cautions import Cautions
from secure_fl.audit.evidence import Evidence
from secure_fl.config.history import LABELS_DISAGREE, WARNINGS
from secure_fl.federation.events import LabelsChecked
from secure_fl.protocol.position import Standing

STANDINGS: dict[Standing, str] = {
    "aside": "found that its labels or its weights disagree with its peers', and stood aside",
    "overruled": "went on in spite of its finding, because its operator overruled that",
    "sound": "put right what it had found, and returned",
}


def label_cautions(evidence: Evidence) -> Cautions:
    """A site's own journal counts, and failing that its signed word in the aggregator's."""
    logs = sorted(evidence.sound_logs, key=lambda log: log is not evidence.hub)
    latest = {
        line.site if log is evidence.hub else log.name: line
        for log in logs
        for line in log.all(LabelsChecked)
    }
    for site, line in latest.items():
        if line.standing != "sound":
            then = " Its operator overruled that." * (line.standing == "overruled")
            found = WARNINGS[LABELS_DISAGREE]
            yield LABELS_DISAGREE, f"At {site}, since round {line.round}: {found}{then}"
