"""What the protocol discloses, and to whom. The plan and the audit quote the same words."""

from collections.abc import Sequence

from secure_fl.audit import fields
from secure_fl.audit.words import listed, small
from secure_fl.config.cohorts import SMALLEST_HIDING_COHORT
from secure_fl.config.study import StudyConfig
from secure_fl.federation import programme
from secure_fl.federation.events import Transfer
from secure_fl.files.records import Record
from secure_fl.protocol.sums import STEP_SLOTS


class MessageKind(Record):
    type: str
    title: str
    content: str
    readers: str
    when: str


class KeyKind(Record):
    name: str
    holders: str
    purpose: str
    kept: str


class Exposure(Record):
    """What it takes to isolate one site's update from a cohort's sum."""

    cohort: int
    sites: tuple[str, ...]
    colluders: int
    """The fewest other sites that can do it."""
    text: str


_PUBLIC = "Everyone in the study."
_EPOCH = "At each start, resume and rejoin."

_KINDS = (
    MessageKind(
        type="upload",
        title="Encrypted update",
        content="How far training has moved the model's shared parameters and, where merging is "
        "tailored (FCA), the mean and spread of each unit's activation. Without differential "
        "privacy, also the update's size, a coarse score of the site's model, and two bits about "
        "its labels, for the second opinion. Padded, encrypted, signed.",
        readers="The aggregator cannot read it. Sites decrypt only the sum over its cohort.",
        when="Every round.",
    ),
    MessageKind(
        type="step",
        title="Encrypted step",
        content="The sum of the training patients' clipped gradients, and their number, both with "
        "noise; and a sketch of the model that all sites share. Padded, encrypted, signed.",
        readers="The aggregator cannot read it. Sites decrypt only the sum over its cohort.",
        when="Under differential privacy with joint steps, `dp.steps` times a round.",
    ),
    MessageKind(
        type="decision",
        title="Decision",
        content="One signed bit for each cohort: accepted or rejected.",
        readers="The coordinator and, in a study with a global model, every site.",
        when="Every round.",
    ),
    MessageKind(
        type="position",
        title="Position",
        content=f"Signed: {fields.in_words(fields.POSITION)}.",
        readers=_PUBLIC,
        when="Before every sum.",
    ),
    MessageKind(
        type="vote",
        title="Encrypted vote",
        content="One bit for each unit: whether it should stay local. Padded, encrypted, signed.",
        readers="The aggregator cannot read it. Sites decrypt only the totals over all sites.",
        when="After the warm-up, and again each round until all sites hold its result.",
    ),
    MessageKind(
        type="survey",
        title="Encrypted survey",
        content="Histograms of the patients' image sizes, spacing, intensities and structures, on "
        "fixed bins. Padded, encrypted, signed. Under DP they are few, and noised.",
        readers="The aggregator cannot read it. Sites decrypt only the totals over all sites.",
        when="Once, before training, in a study without `image_size`.",
    ),
    MessageKind(
        type="pooling",
        title="Encrypted share of the results",
        content="Counts of patients by class and subgroup, hashes and then letters of common "
        "subgroup values, sums of test and validation scores, and histograms of predicted "
        "probabilities. Under differential privacy they are noised. Padded, encrypted, signed.",
        readers="The aggregator cannot read it. Sites decrypt only the totals over all sites.",
        when="After the export, in a study with `results`.",
    ),
    MessageKind(
        type="results",
        title="Pooled results",
        content=f"Signed, and the same from every site: {fields.in_words(fields.FIGURES)}.",
        readers="The coordinator.",
        when="At the end of a study with `results`.",
    ),
    MessageKind(
        type="model",
        title="Global model",
        content="The mean of the cohorts' sums that most sites accepted. Signed, not encrypted.",
        readers="The coordinator.",
        when="At the end of a study with `results.release_model`.",
    ),
    MessageKind(
        type="hello",
        title="Public keys",
        content="Fresh public keys (X25519 and ML-KEM-768); hashes of the run, the roster, the "
        "configuration, and the model's sizes and initial weights.",
        readers=_PUBLIC,
        when=_EPOCH,
    ),
    MessageKind(
        type="keys",
        title="Sealed keys",
        content="From each site, a secret for each site after it in the roster. From the first "
        "site, also the sites' common keys. Sealed with X25519 and ML-KEM-768.",
        readers="Each site opens its own part. The aggregator relays it and cannot open it.",
        when=_EPOCH,
    ),
    MessageKind(
        type="confirm",
        title="Key confirmation",
        content="A signed fingerprint, which shows that all sites were given the same keys.",
        readers=_PUBLIC,
        when=_EPOCH,
    ),
    MessageKind(
        type="reply",
        title="Status reply",
        content=f"From the site: {fields.in_words(fields.REPLY)}. Never an error's text. Under "
        f"`join`, its polls and heartbeats hold: {fields.in_words(fields.CALLER)}.",
        readers="The coordinator, which passes the signed statements to every site, "
        "and tells each, in fixed words, which sites the study waits for and why.",
        when="After every step.",
    ),
    MessageKind(
        type="metrics",
        title="Metrics",
        content=f"Inside a status reply: {fields.in_words(fields.METRICS)}. Test results, most "
        f"with a confidence interval, are: {fields.in_words(fields.SCORES)}. The scores have no "
        "noise. A site under differential privacy sends none, though up to release 0.2.0 it did.",
        readers="The coordinator.",
        when="Only if the site's own policy opts in, as every simulated site's does.",
    ),
)
KINDS = {kind.type: kind for kind in _KINDS}
"""What a site sends today, by the names that `kind_of` gives."""

EARLIER_KINDS = {
    "mask": MessageKind(
        type="mask",
        title="Signature of the vote",
        content="A signed hash of the list of units that the vote made local.",
        readers=_PUBLIC,
        when="Once, after the vote.",
    )
}
"""What sites also sent in releases 0.1.0 and 0.2.0."""

EVERY_KIND = KINDS | EARLIER_KINDS

KEYS = (
    KeyKind(
        name="Identity key (Ed25519)",
        holders="Each site its own.",
        purpose="Signs its messages, its journal and its extracts.",
        kept="On the site's disk.",
    ),
    KeyKind(
        name="Exchange keys (X25519 and ML-KEM-768)",
        holders="Each site its own.",
        purpose="Open the sealed keys, and agree on a secret with each other site.",
        kept="In memory, for one epoch.",
    ),
    KeyKind(
        name="Decryption key (BFV)",
        holders="All sites; never the coordinator.",
        purpose="Encrypts updates and decrypts sums.",
        kept="In memory, for one epoch.",
    ),
    KeyKind(
        name="Pairwise pads",
        holders="Each pair of sites in a sum.",
        purpose="Hide a single upload even from a holder of the decryption key.",
        kept="In memory, never used twice.",
    ),
    KeyKind(
        name="Tag key",
        holders="All sites; never the coordinator.",
        purpose="Shows that the aggregator, acting alone, has not altered a sum.",
        kept="In memory, for one epoch.",
    ),
    KeyKind(
        name="Receipt key",
        holders="All sites; never the coordinator.",
        purpose="Makes the keyed hashes by which sites check that they opened the same sum.",
        kept="In memory, for one epoch.",
    ),
    KeyKind(
        name="Journal key (Ed25519)",
        holders="The aggregator.",
        purpose="Signs its journal, and nothing else.",
        kept="On the aggregator's disk.",
    ),
)

JOURNAL_LIMIT = (
    "A journal is the software's own record of the kind, size and hash of each message. It cannot "
    "show what left by another route. Its owner can rewrite it; only another party's journal "
    "exposes that, and only for the messages that passed between them. Heartbeats, repeated "
    "HTTP requests and the random bytes of a connection test are not recorded."
)


def kind_of(message: Transfer) -> str:
    """The message's type, except that an upload other than an update is named after its sum."""
    if message.type != "upload" or not message.slot:
        return message.type
    if message.slot in STEP_SLOTS:
        return programme.STEP.name
    if message.slot >= programme.RESULTS_SLOT:
        return "pooling"
    names = dict(enumerate(kind.name for kind in programme.KINDS))
    return names.get(message.slot, "unknown")


def exposure(cohort: int, sites: Sequence[str]) -> Exposure:
    """Say who can single out a member's update, in a study whose sites exchange updates."""
    mates = len(sites) - 1
    if not mates:
        text = f"Every other site can read the update of {sites[0]}."
    elif len(sites) < SMALLEST_HIDING_COHORT:
        text = f"{listed(sites)} can each work out the other's update, with nobody's help."
    else:
        others = "Both other members" if mates == 2 else f"All {mates} other members"
        text = (
            f"{others} together, by pooling their own updates. Fewer cannot, even with the "
            "aggregator's help, unless they can guess the rest."
        )
    return Exposure(cohort=cohort, sites=tuple(sites), colluders=max(mates, 1), text=text)


def planned_exposure(config: StudyConfig, cohort: int) -> Exposure:
    """As `exposure`, but for the smallest sum that the study allows, whatever the policies say."""
    sites = config.summed_cohorts[cohort]
    fewest = 1 if config.allow_peer_visibility else SMALLEST_HIDING_COHORT
    if config.absence != "continue" or len(sites) <= fewest:
        return exposure(cohort, sites)
    if fewest == 1:
        least = "With allow_peer_visibility any one site may suffice"
    else:
        least = f"That can be as few as {fewest - 1}"
    text = (
        f"All the other members who are present, by pooling their own updates. {least}, unless a "
        "site's policy sets a larger smallest_cohort."
    )
    return Exposure(cohort=cohort, sites=tuple(sites), colluders=max(fewest - 1, 1), text=text)


def unhidden(exposures: Sequence[Exposure]) -> list[str]:
    """Return the sites whose update one other site can read."""
    return list(dict.fromkeys(s for each in exposures if each.colluders == 1 for s in each.sites))


def what_sites_learn(exposures: Sequence[Exposure]) -> str:
    if seen := unhidden(exposures):
        return f"Each cohort's sum, and from that the single update of {listed(seen, 6)}."
    return (
        f"Only sums, each with at least {min(each.colluders for each in exposures)} other sites' "
        "updates in it. A site's own shows only if all the others in its sum collude, or their "
        "updates can be guessed."
    )


NO_BOUND = "Possibly something about single patients: no differential privacy limits it."


def bound(where: str, epsilon: str, delta: float, every_patient: bool) -> str:
    """`every_patient` is whether the run is known to have used no patient outside epsilon."""
    text = (
        f"At {where}, differential privacy limits what it reveals about any one"
        f"{' training' * (not every_patient)} patient: epsilon at most {epsilon} (smaller is "
        f"stronger), delta {small(delta)}."
    )
    held_out = " Patients held out for validation and testing are not covered."
    return text + held_out * (not every_patient)
