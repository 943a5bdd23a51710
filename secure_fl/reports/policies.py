"""What the plan can say about sites' policies: their own if on this machine, else the starter's."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from secure_fl.audit.cautions import UNPINNED, Cautions
from secure_fl.audit.words import listed, whom
from secure_fl.config.dp import STARTER_CAP
from secure_fl.config.rehearsal import approved_as
from secure_fl.config.study import StudyConfig
from secure_fl.errors import SecureFLError
from secure_fl.federation.codes import Refusal
from secure_fl.files.records import Record
from secure_fl.privacy.budget import CapShare, cap_share
from secure_fl.site.terms import place_of, policy_for, share_of_cap
from secure_fl.storage.approvals import read_approvals
from secure_fl.storage.home import site_home
from secure_fl.storage.policy import PolicyError, Terms
from secure_fl.storage.policy_file import load_terms


class CapUse(Record):
    """What the study does to the lifetime cap on epsilon, at sites where that is the same."""

    sites: tuple[str, ...]
    own_policy: bool
    """False if the starter policy's cap and an empty ledger are assumed."""
    cap: float
    before: float
    after: float
    share: float
    whose: str = ""


@dataclass(frozen=True)
class LocalPolicies:
    """The policies of those sites of a study whose homes are on this machine."""

    config: StudyConfig
    policies: Mapping[str, Terms]
    home: Callable[[str], Path]

    @classmethod
    def read(cls, config: StudyConfig, home: Callable[[str], Path] = site_home) -> "LocalPolicies":
        policies = {}
        for name in config.site_names:
            with contextlib.suppress(PolicyError):
                policies[name] = _terms_for(config, home(name))
        return cls(config, policies, home)

    def cap_uses(self) -> Iterator[CapUse]:
        alike: dict[tuple[bool, CapShare], list[str]] = {}
        for name in () if self.config.rehearsal else self.config.site_names:
            own = self._own_share(name)
            if share := own or cap_share(self.config, name, STARTER_CAP):
                alike.setdefault((own is not None, share), []).append(name)
        for (own_policy, share), sites in alike.items():
            yield CapUse(
                sites=tuple(sites), own_policy=own_policy, share=share.share, **vars(share)
            )

    def _own_share(self, name: str) -> CapShare | None:
        # A ledger that cannot be read stops the site itself, which then says why.
        with contextlib.suppress(SecureFLError):
            if policy := self.policies.get(name):
                folder = place_of(self.home(name), self.config, "").home
                return share_of_cap(self.config, name, policy.epsilon_cap, folder)
        return None

    def unpinned(self) -> Cautions:
        """Warn of policies that pin nothing. Under `run`, the job's author then sets the terms."""
        if bare := [name for name, policy in self.policies.items() if not policy.configurations]:
            who = f"The policy of {whom(bare, self.config.site_names)} pins no configuration."
        elif len(self.policies) < len(self.config.sites):
            who = "By default, a site's policy pins no configuration."
        else:
            return
        yield "unpinned_policy", f"{who} {UNPINNED} Pin this hash, as section 7 shows."

    def uncapped(self) -> Cautions:
        """Warn of policies without a cap, for which the plan shows the study's epsilon as one."""
        private = (name for name in self.policies if self.config.dp_charged(name))
        if bare := [name for name in private if self.policies[name].epsilon_cap is None]:
            yield (
                "no_cap",
                f"The policy of {whom(bare, self.config.site_names)} sets no `epsilon_cap`. The "
                "lifetime cap shown is only this study's epsilon: a later study may raise it.",
            )

    def not_listed(self) -> Cautions:
        hashes = approved_as(self.config)
        pinning = {n: p.configurations for n, p in self.policies.items() if p.configurations}
        if others := [name for name, pinned in pinning.items() if hashes.isdisjoint(pinned)]:
            text = f"The policy of {listed(others)} does not list this hash yet."
            if all(site.key for site in self.config.sites):
                text = f"This study awaits the approval of {listed(others)}."
            yield "not_pinned", text


def _terms_for(config: StudyConfig, home: Path) -> Terms:
    try:
        return policy_for(home, config)
    except Refusal:  # The site has approved other studies only.
        terms = load_terms(home)
        listed = (*terms.configurations, *read_approvals(home))
        return terms.model_copy(update={"configurations": listed})


def cap_sentence(uses: tuple[CapUse, ...]) -> str:
    """Say what share of a cap the study spends, at the site where that is known best or is most."""
    if not uses:
        return ""
    use = max(uses, key=lambda each: (each.own_policy, each.after / each.cap))
    whose = f"the lifetime privacy budget of {listed(use.sites, 3)}"
    if not use.own_policy:
        whose = "a site's default lifetime privacy budget"
    if use.after > use.cap:
        return (
            f"The study would take epsilon from {use.before:.2f} to {use.after:.2f}, past {whose} "
            f"({use.cap:g}), and be refused."
        )
    left = 1 - use.after / use.cap
    rest = f"{left:.0%}" if left >= 0.005 else "nothing"
    return (
        f"The study spends {use.share:.0%} of {whose} (epsilon {use.cap:g}){use.whose}. That "
        f"never comes back, and leaves {rest} for later studies."
    )
