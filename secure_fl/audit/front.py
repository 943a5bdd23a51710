"""The audit's first page, in plain words."""

from collections import Counter
from collections.abc import Iterator

from secure_fl.audit import disclosure, trust
from secure_fl.audit.approved import Approved
from secure_fl.audit.disclosure import EVERY_KIND
from secure_fl.audit.evidence import Evidence
from secure_fl.audit.findings import sites_where
from secure_fl.audit.history import start_cautions
from secure_fl.audit.result import Facts, PlannedAndActual
from secure_fl.audit.sites import WITHOUT_DP
from secure_fl.audit.words import at_most, count, size, span, whom
from secure_fl.config.cohorts import Cohorts
from secure_fl.config.history import START_NOT_COVERED
from secure_fl.config.study import StudyConfig
from secure_fl.federation.pinned import Pinned
from secure_fl.privacy.guarantee import shared_noise_terms

_NOUNS = {"upload": "encrypted updates", "vote": "encrypted votes", "decision": "signed decisions"}
_NOUNS |= {"pooling": "encrypted shares of the results", "model": "the global model"}
_RELEASED = {"results": "results pooled over all sites", "model": "the global model"}
_LEAKAGE = {
    "leakage_found": "leakage was found",
    "too_few_patients": "there were too few patients to tell",
    "not_ruled_out": "leakage is not ruled out",
    "none_found": "it found no leakage",
}
_NOT_RUN = "it was not run"
_UNKNOWN = "Unknown: these records cannot show that differential privacy limits it."
_NO_DP = "no differential privacy"


def what_left(facts: Facts) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for site in facts.sites.values():
        sizes.update({kind: traffic.bytes for kind, traffic in site.sent.items()})
    if not sizes:
        yield "No usable record shows that anything left."
        return
    senders = sites_where(facts, lambda site: site.sent)
    who = senders[0] if len(senders) == 1 else count(len(senders), "site")
    main = [f"{noun} ({size(sizes[kind])})" for kind, noun in _NOUNS.items() if kind in sizes]
    rest = sum(total for kind, total in sizes.items() if kind not in _NOUNS)
    # Status replies go to the driver, so the aggregator's journal lacks them.
    partial = "At least " * bool(sites_where(facts, lambda site: site.metrics_shared is None))
    parts = ", ".join([*main, f"{'and ' * bool(main)}keys and status messages ({size(rest)})"])
    yield f"{partial}{size(sizes.total())} left {who}: {parts}."
    if sizes.keys() <= EVERY_KIND.keys():
        yield "None of these kinds of message carries an image, a label or a patient identifier."
    if sharing := sites_where(facts, lambda site: site.metrics_shared):
        why = "as simulated sites allow" if facts.simulated else "as each site's policy allows"
        yield (
            f"Training and test scores went in readable form from {whom(sharing, facts.sites)} to "
            f"the coordinator, {why}."
        )
    elif not partial:
        own = " of a single site" * ("results" in sizes)
        yield f"No training or test score{own} was shared."
    if released := [text for kind, text in _RELEASED.items() if kind in sizes]:
        yield f"As the study says, the coordinator was given {' and '.join(released)}."
    if earlier := facts.home.earlier_runs if facts.home else ():
        total = size(sum(run.bytes_sent for run in earlier))
        yield f"That was its latest run; in {count(len(earlier), 'earlier run')}, {total} left."


def who_could_learn(facts: Facts, evidence: Evidence) -> dict[str, str]:
    otherwise = "The usable records show no update passing between sites."
    guarantee = _guarantee(facts, evidence)
    return trust.who_could_learn(facts.mode, facts.exposures, otherwise, guarantee)


def _guarantee(facts: Facts, evidence: Evidence) -> str:
    if any(canary.result.violated for canary in facts.canaries):
        return "More than is claimed: a test of the training code contradicts its epsilon."
    if void := sites_where(facts, lambda site: site.dp == "void"):
        where = whom(void, facts.sites)
        return f"Possibly training images: the settings voided differential privacy at {where}."
    spent = {name: site.spending for name, site in facts.sites.items() if site.spending}
    if not spent:
        known = facts.study and not sites_where(facts, lambda site: site.dp == "unverified")
        return disclosure.NO_BOUND if known else _UNKNOWN
    most = at_most(max(each.epsilon for each in spent.values()))
    ever = at_most(max(each.ledger_epsilon for each in spent.values()))
    delta = max(each.delta for each in spent.values())
    joint = bool(evidence.lead and evidence.lead.pinned.config.joint_steps)
    text = disclosure.bound(whom(spent, facts.sites), most, delta, every_patient=joint)
    if shared := [
        (s.colluders, s.epsilon_alone or s.epsilon) for s in spent.values() if s.colluders
    ]:
        text += f" {shared_noise_terms(*max(shared))}"
    text += f" {START_NOT_COVERED}" * any(start_cautions(evidence))
    if facts.home and (bare := facts.home.runs_without_dp):
        return f"{text} Nothing limits what {count(len(bare), 'other run')} of the site revealed."
    text += f" With the site's other runs, epsilon is at most {ever}." * (ever != most)
    used = [each.ledger_epsilon / each.cap for each in spent.values() if each.cap]
    # A simulation or a rehearsal is charged to a ledger of its own, and not to the site's.
    if used and not (facts.simulated or evidence.rehearsal):
        text += f" {'Up to ' * (len(used) > 1)}{max(used):.0%} of the lifetime cap is spent."
    return text


def attack(facts: Facts) -> str:
    outcomes: Counter[str] = Counter()
    for site in facts.sites.values():
        attacks = (site.leakage.own, site.leakage.peers_saw) if site.leakage else ()
        verdicts = {each.verdict for each in attacks if each}
        outcomes[next((t for v, t in _LEAKAGE.items() if v in verdicts), _NOT_RUN)] += 1
    if not outcomes.keys() - {_NOT_RUN}:
        return "No attack on the models was run, so their leakage is not measured."
    told = (
        text + f" at {count(outcomes[text], 'site')}" * (len(outcomes) > 1)
        for text in (*_LEAKAGE.values(), _NOT_RUN)
        if outcomes[text]
    )
    text = f"An attack on the models tried to pick out training patients: {'; '.join(told)}."
    if unseen := sites_where(facts, lambda site: site.leakage and site.leakage.rounds is None):
        text += f" What peers saw in each round is not measured at {whom(unseen, facts.sites)}."
    if sites_where(facts, lambda site: site.dp in WITHOUT_DP):
        return f"{text} Without differential privacy, no result shows that patients are safe."
    return text + " A stronger attack might find more." * (_LEAKAGE["none_found"] in outcomes)


def planned_and_actual(
    facts: Facts, evidence: Evidence, approved: Approved | None
) -> Iterator[PlannedAndActual]:
    """Compare the run with its plan, or else with the configuration first pinned."""
    if not (facts.study and evidence.lead):
        return
    study, first = facts.study, evidence.lead.all(Pinned)[0]
    config, digest = (approved or first).config, (approved or first).digest
    yield _row("Rounds", str(config.rounds), str(study.rounds_completed))
    regrouped = config.cohort_members != study.cohorts
    yield _row("Sites", _grouping(config.cohort_members), _grouping(study.cohorts), regrouped)
    yield from _uploads(facts, config, approved)
    yield _epsilon(facts, evidence, approved)
    yield _row("Incidents", "none", (told := _incidents(facts)) or "none recorded", bool(told))
    yield _row("Configuration hash", digest[:16], study.configuration[:16])


def _row(what: str, planned: str, actual: str, differs: bool | None = None) -> PlannedAndActual:
    differs = planned != actual if differs is None else differs
    return PlannedAndActual(what=what, planned=planned, actual=actual, differs=differs)


def _uploads(
    facts: Facts, config: StudyConfig, approved: Approved | None
) -> Iterator[PlannedAndActual]:
    planned = {name: site.planned_upload_bytes for name, site in facts.sites.items()}
    if approved and approved.upload_bytes:
        planned = {name: approved.upload_bytes.get(name, 0) * config.rounds for name in planned}
    pairs = [
        (total, sum(site.sent[kind].bytes for kind in ("upload", "step") if kind in site.sent))
        for name, site in facts.sites.items()
        if (total := planned[name]) and site.source != "none"
    ]
    if pairs:
        shrinks = config.merge_rule.votes
        expected, actual = (span(map(size, sorted(side))) for side in zip(*pairs, strict=True))
        differs = any(sent > total for total, sent in pairs) if shrinks else expected != actual
        yield _row("Updates from a site", "at most " * shrinks + expected, actual, differs)


def _incidents(facts: Facts) -> str:
    kinds = Counter(event.kind.replace("_", " ") for event in facts.events)
    kinds["skipped sum"] = sum(len(cohort.skipped) for cohort in facts.cohorts)
    kinds["key renewal"] = kinds["epoch"]
    kinds["member change"], kinds["lost round"] = kinds["members"], kinds["round lost"]
    nouns = (
        "amendment",
        "member change",
        "lost round",
        "failed tag",
        "rollback",
        "skipped sum",
        "key renewal",
    )
    return ", ".join(count(kinds[noun], noun) for noun in nouns if kinds[noun])


def _epsilon(facts: Facts, evidence: Evidence, approved: Approved | None) -> PlannedAndActual:
    training = sites_where(facts, lambda site: site.dp != "not_needed")
    promises = {name: evidence.promise(name) for name in training}
    if approved:
        config = approved.config
        promises |= {name: config.dp_at(name) for name in promises if name in config.site_names}
    budgets = {name: dp.epsilon for name, dp in promises.items() if dp}
    bare = sites_where(facts, lambda site: site.dp in ("none", "void"))
    sites = {name: site for name, site in facts.sites.items() if name not in bare}
    spent = {name: site.spending.epsilon for name, site in sites.items() if site.spending}

    def at(words: str, number: int) -> list[str]:
        return [words + f" at {count(number, 'site')}" * (number < len(promises))] * bool(number)

    planned = [f"at most {span(f'{b:g}' for b in sorted(budgets.values()))}"] if budgets else []
    actual = [span(map(at_most, sorted(spent.values())))] if spent else []
    planned += at(_NO_DP, len(promises) - len(budgets))
    actual += at("not shown", len(promises) - len(spent) - len(bare)) + at(_NO_DP, len(bare))
    differs = any(name in bare or spent.get(name, 0) > most for name, most in budgets.items())
    untrained = "none: it only tests"
    return _row("Epsilon", "; ".join(planned) or untrained, "; ".join(actual) or untrained, differs)


def _grouping(cohorts: Cohorts) -> str:
    sizes = sorted(map(len, cohorts))
    return f"{sum(sizes)}, in {count(len(sizes), 'cohort')} of {span(map(str, sizes))}"
