"""Opening sums at a site, and keeping count of those that it rejects."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from secure_fl.crypto.packing import Integers
from secure_fl.federation import events
from secure_fl.federation.messages import FailedTag
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.transport import Parcel
from secure_fl.protocol.errors import PeerError, SumRejected
from secure_fl.protocol.session import Session
from secure_fl.protocol.strikes import Strikes
from secure_fl.storage.metrics import Verdict
from secure_fl.storage.strike_book import StrikeBook, StrikeCounts
from secure_fl.update import Layout, Source


@dataclass
class OpenedSums:
    sources: list[Source] = field(default_factory=list)
    rejected: list[Verdict] = field(default_factory=list)
    """The cohorts that are rejected unseen, and why."""


class SumReader:
    """`strikes` is shared with the site's sessions, and is read afresh before each decryption."""

    def __init__(self, home: Path, journal: Recorder) -> None:
        self._home, self._journal, self._book = home, journal, StrikeBook(home)
        self.strikes = Strikes()
        self.failed_tag: FailedTag | None = None
        """Of the step under way."""

    def refresh(self) -> str:
        """Read the strikes again. Returns when the operator last cleared them."""
        counts = self._book.read()
        self.strikes.failures = dict(counts.failures)
        return counts.cleared

    def open_sums(
        self, session: Session, round_: int, layout: Layout, sums: Sequence[tuple[int, Parcel]]
    ) -> OpenedSums:
        opened = OpenedSums()
        for cohort, parts in sums:
            reason = None
            try:
                with self._counting():
                    if session.can_open(cohort):
                        source = session.open_sum(round_, layout, cohort, parts)
                        opened.sources += [source] if source else []
                    elif self.strikes.banned(session.epoch.roster.cohorts[cohort]):
                        reason = "banned"
            except PeerError as error:
                reason = self.refuse(round_, error)
            if reason:
                opened.rejected.append(Verdict(cohort=cohort, accepted=False, reason=reason))
        return opened

    def open_votes(self, session: Session, round_: int, parts: Parcel) -> Integers | None:
        try:
            with self._counting():
                return session.open_votes(round_, parts)
        except PeerError as error:
            self.refuse(round_, error)
            return None

    def strike_off(self, cohort: Sequence[str], round_: int) -> None:
        """Stop summing with the site's own cohort, whose members were given different sums."""
        with self._counting():
            self.strikes.ban(cohort)
        self._journal.record(events.SumsDiffered(round=round_))
        note(
            self._home,
            f"Round {round_}: the sites of this cohort were given different sums, or one of them "
            "says so falsely. This site sums with them no more, until `secure-fl clear` is run.",
        )

    def refuse(self, round_: int, error: PeerError) -> str:
        """Log and journal a wrong message, and return the reason for the site's metrics."""
        note(self._home, str(error))
        if not isinstance(error, SumRejected):
            self._journal.record(events.Refused(round=round_, site=error.site, reason=str(error)))
            return "invalid_sum"
        self.failed_tag = FailedTag(cohort=error.cohort, banned=error.banned)
        self._journal.record(events.TagFailed(round=round_, **self.failed_tag.model_dump()))
        return "failed_tag"

    @contextlib.contextmanager
    def _counting(self) -> Iterator[None]:
        """Store a new strike before anything else happens, since timing alone can reveal it."""
        with self._book.locked() as before:
            self.strikes.failures = dict(before.failures)
            try:
                yield
            finally:
                if (failures := dict(self.strikes.failures)) != before.failures:
                    self._book.write(StrikeCounts(failures=failures, cleared=before.cleared))
