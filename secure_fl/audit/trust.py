"""Who must be trusted, which depends on how a study is started. Plan and audit quote this."""

from collections.abc import Sequence
from typing import Literal

from secure_fl.audit.disclosure import Exposure, what_sites_learn
from secure_fl.files.records import Record

Mode = Literal["simulate", "run", "join"]
"""The command that starts the sites. With `join`, the other side runs `coordinate`."""

SHARED_CLUSTER = (
    "whoever submits the job, and every holder of the cluster's token, can read every site's images"
)


class Knowledge(Record):
    who: str
    learns: str
    can_do: str


_SEEN = "Who takes part, sizes, timing, status, decisions, and any results that the sites release."

_CONTROL: dict[Mode, str] = {
    "simulate": "Everything. A simulation keeps all sites' images and keys on one machine.",
    "run": f"Everything: {SHARED_CLUSTER} and keys.",
    "join": "At a site: all that it holds, and the sums. The coordinator can run no code there.",
}

_SITES = (
    Knowledge(
        who="One site",
        learns="Each cohort's sum of updates, less its own part, and the totals of a vote.",
        can_do="Spoil its own cohort's sum, which the others then screen; stop the run.",
    ),
    Knowledge(
        who="The aggregator and some sites together",
        learns="The same sums, less those sites' parts. A site stays hidden while its sum has "
        "another honest member whose update they cannot predict.",
        can_do="Forge sums, which leaves only screening; waste this study's privacy budget.",
    ),
)
_STALL = (
    "Stall the run, waste a few rounds of privacy budget, or make an honest site look absent or at "
    "fault; not alter a sum unnoticed."
)

_ON_ONE_CLUSTER = (
    Knowledge(
        who="Whoever submits the job, or holds the cluster's token",
        learns="Everything at every site: images, labels, keys and models.",
        can_do="Run any code at any site. The rows below do not bind them.",
    ),
    Knowledge(who="Whoever only reads the aggregator's records", learns=_SEEN, can_do="Nothing."),
    Knowledge(who="An aggregator that runs no code at a site", learns=_SEEN, can_do=_STALL),
    *_SITES,
)
_OVER_HTTPS = (
    Knowledge(who="The coordinator, which runs the aggregator", learns=_SEEN, can_do=_STALL),
    Knowledge(
        who="A proxy that inspects TLS, or a reverse proxy",
        learns="What the coordinator does of the sites behind it: names, public keys, the study's "
        "hash, sizes, timing, status, decisions and shared scores. It can open no update or sum.",
        can_do="Delay or drop traffic, or pose as the coordinator. It cannot forge or replay a "
        "site's request.",
    ),
    Knowledge(
        who="The rest of the network",
        learns="Which machines connect, when, and how much they send.",
        can_do="Cut or flood the link.",
    ),
    *_SITES,
    Knowledge(
        who="Whoever controls a site's machine, or its own Ray",
        learns="That site's images, keys and model, and the sums.",
        can_do="Act as that site.",
    ),
)

_ONE_DOMAIN = (
    "One Ray cluster is one trust domain, and so is the machine of a simulation. Encryption "
    "protects against someone who reads a party's messages and storage. Whoever can run code on "
    "the cluster can learn everything and do anything."
)
_OWN_DOMAIN = (
    "Each site trusts its own machine, its own Ray and its own copy of the study. It must confirm "
    "the other sites' keys with their owners: whoever holds several of them counts as that many "
    "sites."
)
_LIMITS = (
    "A sum hides a site only as far as the other members' updates are unknown. A dishonest "
    "coordinator, with one site's help, may be able to make them predictable; "
    "differential privacy holds even then. Updates, sums and trained models all derive from "
    "patients' images, and can reveal something of them.",
    "Epsilon does not cover timing and failures, a patient's records at another site, or initial "
    "weights that were trained on the same patients. A site's split of its patients is treated as "
    "public. Without differential privacy, and in rounds run by releases up to 0.2.0, decisions "
    "and scores depend on validation and test patients, without noise.",
    "Screening catches malfunction, not a backdoor that behaves well on validation data. Under "
    "differential privacy it catches a broken model, and not wrong labels or a wrong gradient of "
    "the right size. A tag proves correct addition, not honest inputs.",
    "Side channels are out of scope, and so is a quantum computer that exists during the study, "
    "which could forge signatures. A trained model is not encrypted, nor is the cache in which a "
    "site keeps prepared copies of its images during a run: guarding both is up to the site.",
    "The cryptographic primitives come from Microsoft SEAL and pyca/cryptography. The way in "
    "which they are composed here has had no outside review.",
    "This document makes no claim of compliance with any law or regulation.",
)


def who_could_learn(
    mode: Mode, exposures: Sequence[Exposure], otherwise: str, of_a_patient: str
) -> dict[str, str]:
    """Say what each party learns. Without `exposures`, another site learns `otherwise`."""
    if mode == "join":
        first = {"The coordinator, or a proxy that inspects TLS": f"{_SEEN} No image or update."}
    else:
        first = {"The aggregator": f"{_SEEN} Its messages show no update."}
    return {
        **first,
        "Another site": what_sites_learn(exposures) if exposures else otherwise,
        "Anyone with a sum or a trained model": of_a_patient,
        "Whoever controls the computers": _CONTROL[mode],
    }


def knowledge(mode: Mode) -> tuple[Knowledge, ...]:
    return _OVER_HTTPS if mode == "join" else _ON_ONE_CLUSTER


def limits(mode: Mode) -> tuple[str, ...]:
    return (_OWN_DOMAIN if mode == "join" else _ONE_DOMAIN, *_LIMITS)
