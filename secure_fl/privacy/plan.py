"""The one plan that drives sampling, clipping, noise and accounting."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from secure_fl.config.agreed import Study
from secure_fl.config.dp import DpConfig
from secure_fl.errors import ConfigError
from secure_fl.privacy.accounting import Release, ReleaseKind, epsilon
from secure_fl.privacy.allowances import ALLOWANCES
from secure_fl.privacy.ledger import LedgerRecord

# FCA ignores a difference below three standard deviations of its noise, and that noise grows
# with the root of the number of units. The plan is made without a model, so it takes a small one.
_NOISE_MARGIN = 3
_NOMINAL_UNITS = 256
_LEAST_SPENT = 0.99
# Of a budget that is shared out in closed form. The rest is for the accountant's own margins.
_USABLE = 0.998


@dataclass(frozen=True)
class Plan:
    """What a site will release. It depends on no image, and on no deadline."""

    epsilon: float
    """The budget. `planned_epsilon` is at most this."""
    delta: float
    rounds: int
    sample_rate: float
    steps: int
    """Steps in each round."""
    images_per_patient: int
    clip_norm: float
    noise_multiplier: float
    moment_rounds: int
    """Moments are released in rounds 1 to this; 0 if never."""
    moment_noise_multiplier: float
    moments_from_patients: int | None
    """The fewest training patients at which moments are released; None if the study has none."""
    notes: tuple[str, ...]
    """What the site's operator should be told. Free of counts and identifiers."""
    joint: bool = False
    """Whether the noise goes into secure sums, and never to the job."""
    shares: int = 1
    """How many sites' shares make up each noise multiplier."""
    others: tuple[Release, ...] = ()
    """The noised sums in `ALLOWANCES`."""

    @property
    def gradients(self) -> Release:
        """One round's training."""
        release = _gradients(self.noise_multiplier, self.sample_rate, self.steps)
        return release.model_copy(update={"shares": self.shares})

    def release(self, kind: ReleaseKind, round_: int) -> Release | None:
        """What one charge of this kind pays for; None if the plan has no such release."""
        planned = (*self.releases(round_), *self.others) if self.rounds else self.others
        return next((release for release in planned if release.kind == kind), None)

    def moments(self, round_: int) -> Release | None:
        released = 1 <= round_ <= self.moment_rounds
        return _moments(self.moment_noise_multiplier, 1) if released else None

    def releases(self, round_: int) -> tuple[Release, ...]:
        moments = self.moments(round_)
        return (self.gradients, moments) if moments else (self.gradients,)

    def releases_from(self, first_round: int) -> list[Release]:
        """Return all that is released from that round on. Round 1 includes what precedes it."""
        rounds = range(first_round, self.rounds + 1)
        others = [each for each in self.others if first_round <= 1 or each.patients != "training"]
        return [*(release for round_ in rounds for release in self.releases(round_)), *others]

    @property
    def planned_epsilon(self) -> float:
        return epsilon(self.releases_from(1), self.delta)

    @property
    def epsilon_alone(self) -> float:
        """The same if every other site works against this one. It differs with shared noise."""
        return epsilon(self.releases_from(1), self.delta, alone=True)


@dataclass(frozen=True)
class Earlier:
    """What a run had done when it was extended. The plan shares out the rest of the budget."""

    rounds: int = 0
    releases: tuple[Release, ...] = ()
    noise: float = 0.0
    """The noise that it has trained with since. Its cap was checked for that, so it never falls."""

    @classmethod
    def of(cls, ledger: LedgerRecord | None, run: str, extended_after: int = 0) -> Self:
        entries = [entry for entry in (ledger.entries if ledger else ()) if entry.run == run]
        before = tuple(entry.release for entry in entries if entry.round <= extended_after)
        since = (entry.release for entry in entries if entry.round > extended_after)
        noises = [release.noise_multiplier for release in since if release.kind == "gradients"]
        return cls(extended_after, before, noises[-1] if noises else 0.0)


NOTHING_EARLIER = Earlier()


def make_plan(
    config: Study, site: str, patients: int | None = None, earlier: Earlier = NOTHING_EARLIER
) -> Plan | None:
    """Plan the DP training of `site`. Returns None if it has no DP.

    `patients`, the number of training patients, is treated as public. It decides only whether
    delta is small enough and whether moments are released. Without it, the plan is that of a
    site below `moments_from_patients`.
    """
    return site_plan(config, site, patients, earlier) if config.dp_at(site) else None


def site_plan(
    config: Study, site: str, patients: int | None = None, earlier: Earlier = NOTHING_EARLIER
) -> Plan | None:
    """The same for any site. One that only tests plans no rounds."""
    dp = config.dp_for(site)
    if dp is None:
        return None
    rounds = config.rounds if config.site(site).trains else 0
    if patients is not None:
        _check_size(dp, site, patients)
    moment_rounds = _rounds_with_moments(config) if dp.moments_share and rounds else 0
    moment_noise, threshold = _moment_noise(dp, moment_rounds) if moment_rounds else (0.0, None)
    if threshold is None or patients is None or patients < threshold:
        moment_rounds, moment_noise = 0, 0.0
    moments_left = moment_rounds - earlier.rounds
    trainers = sum(each.trains for each in config.sites)
    shares = trainers - dp.colluders if dp.noise == "shared" else 1
    allowed = tuple(_allowed(config, site, dp, shares, earlier))
    made = {each.kind for each in earlier.releases}
    every = [*earlier.releases, *(each for each in allowed if each.kind not in made)]
    others = [each for each in every if each.patients == "training"]
    if moments_left > 0:
        others.append(_moments(moment_noise, moments_left))
    steps = dp.steps * max(rounds - earlier.rounds, 1)
    return Plan(
        epsilon=dp.epsilon,
        delta=dp.delta,
        rounds=rounds,
        sample_rate=dp.sample_rate,
        steps=dp.steps,
        images_per_patient=dp.images_per_patient,
        clip_norm=dp.clip_norm,
        noise_multiplier=max(_gradient_noise(dp, site, steps, others), earlier.noise),
        moment_rounds=moment_rounds,
        moment_noise_multiplier=moment_noise,
        moments_from_patients=threshold,
        notes=_notes(config, dp, None if moment_rounds else threshold),
        joint=config.joint_steps,
        shares=shares,
        others=allowed,
    )


def _allowed(
    config: Study, site: str, dp: DpConfig, shares: int, earlier: Earlier
) -> Iterator[Release]:
    """Yield the release of each allowance. After an extension, test patients have what is left."""
    trains, whole = config.site(site).trains, _USABLE * _gaussian_mu(dp) ** 2
    tested = (each for each in earlier.releases if each.patients != "training" and earlier.rounds)
    left = whole - sum(each.noise_multiplier**-2 for each in tested)
    for kind, allowance in ALLOWANCES.items():
        on_training = allowance.patients == "training"
        budget = allowance.share(config) * (whole * trains if on_training else left)
        if on_training and (made := [each for each in earlier.releases if each.kind == kind]):
            # It may not have been sent yet, and an amendment may have left fewer sites to share it.
            yield made[0].model_copy(update={"shares": shares})
        elif budget > 1e-3 * allowance.share(config) * whole:
            yield Release(
                kind=kind,
                noise_multiplier=_round_up(budget**-0.5),
                sample_rate=1.0,
                count=1,
                patients=allowance.patients if trains else "all",
                shares=shares,
            )


def possible_plans(config: Study, site: str, earlier: Earlier = NOTHING_EARLIER) -> list[Plan]:
    """Return the plans that `site` could have, whatever its size: without moments, and with."""
    small = site_plan(config, site, None, earlier)
    if small is None or not config.dp_charged(site):
        return []
    patients = small.moments_from_patients
    possible = patients and patients * small.delta < 1
    large = make_plan(config, site, patients, earlier) if possible else None
    return [small, large] if large else [small]


def _gradients(noise: float, rate: float, count: int) -> Release:
    return Release(kind="gradients", noise_multiplier=noise, sample_rate=rate, count=count)


def _moments(noise: float, count: int) -> Release:
    return Release(kind="moments", noise_multiplier=noise, sample_rate=1.0, count=count)


def _check_size(dp: DpConfig, site: str, patients: int) -> None:
    if patients < 1:
        raise ConfigError(f"{site}: DP needs at least one training patient. Add some to its data")
    if dp.delta * patients >= 1:
        raise ConfigError(
            f"dp.delta: {dp.delta:g} is not below 1 / training patients at {site}, so it would "
            "allow a whole patient to be published. Lower it; 1e-5 is usual"
        )


def _rounds_with_moments(config: Study) -> int:
    if len(config.sites) == 1 or not config.uploads_moments:
        return 0
    return config.merge_rule.rounds_with_moments(config.rounds, config.fca.warmup_rounds)


def _moment_noise(dp: DpConfig, rounds: int) -> tuple[float, int]:
    """Return the moments' noise multiplier, and the fewest patients at which they are useful."""
    noise = _round_up(math.sqrt(rounds / dp.moments_share) / _gaussian_mu(dp))
    return noise, math.ceil(_NOISE_MARGIN * noise * math.sqrt(2 * _NOMINAL_UNITS))


def _gaussian_mu(dp: DpConfig) -> float:
    """Return sensitivity / noise for a single Gaussian release that spends the entire budget."""
    # Imported here: every party reads plans, but few make one.
    from scipy.optimize import brentq
    from scipy.special import log_ndtr, ndtr

    def excess(mu: float) -> float:
        centre = -dp.epsilon / mu
        paid = math.exp(dp.epsilon + log_ndtr(centre - mu / 2))
        return float(ndtr(centre + mu / 2)) - paid - dp.delta

    return float(brentq(excess, 1e-4, 1e3))


def _gradient_noise(dp: DpConfig, site: str, steps: int, others: list[Release]) -> float:
    def spent(noise: float) -> float:
        return epsilon([_gradients(noise, dp.sample_rate, steps), *others], dp.delta)

    # The central limit of the subsampled Gaussian: only a start, which the accountant corrects.
    guess = math.log1p((_gaussian_mu(dp) / dp.sample_rate) ** 2 / steps) ** -0.5
    noise = _search(spent, dp.epsilon, guess)
    if noise is None:
        raise ConfigError(
            f"dp.epsilon: no noise keeps {steps} steps at {site} within {dp.epsilon:g}. "
            "Raise epsilon or delta, or lower `rounds` or `dp.steps`"
        )
    return noise


def _search(spent: Callable[[float], float], budget: float, noise: float) -> float | None:
    """Find the least noise that stays within `budget`, in few calls of the accountant."""
    aim = budget * (1 + _LEAST_SPENT) / 2
    too_low, enough = 0.0, math.inf
    for attempt in range(40):
        noise = _round_up(noise)
        value = spent(noise)
        if value <= budget:
            enough = min(enough, noise)
        else:
            too_low = max(too_low, noise)
        if _LEAST_SPENT * budget <= value <= budget or enough <= too_low * 1.002:
            break
        noise *= min(max((value / aim) ** 0.8, 0.5), 2.0)
        if too_low and enough < math.inf and (attempt > 3 or not too_low < noise < enough):
            noise = math.sqrt(too_low * enough)
    return enough if enough < math.inf else None


def _round_up(value: float) -> float:
    """Round up to four digits, so that the figure in a report is the figure used."""
    scale = 10 ** (3 - math.floor(math.log10(value)))
    return float(f"{math.ceil(value * scale) / scale:.4g}")


def _notes(config: Study, dp: DpConfig, threshold: int | None) -> tuple[str, ...]:
    notes = [
        f"Each step samples patients at a rate of {dp.sample_rate:g}. Under DP, "
        f"`training.batch_size` ({config.training.batch_size}) only limits the images in memory."
    ]
    if config.training.keep == "best":
        notes.append("Under DP no validation patient is consulted, so the last model is kept.")
    if threshold is not None:
        notes.append(
            f"Below {threshold} training patients, noised moments would be mostly noise: "
            "such a site spends no budget on them, and FCA averages plainly."
        )
    return tuple(notes)
