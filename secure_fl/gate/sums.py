"""Opening sums at a site, and keeping count of those that it rejects."""

from collections.abc import Sequence

from secure_fl.federation import events
from secure_fl.federation.messages import FailedTag
from secure_fl.federation.recorder import Recorder
from secure_fl.federation.site_log import note
from secure_fl.federation.steps import Parcel
from secure_fl.gate.record import RecordFile
from secure_fl.protocol.errors import PeerError, SumRejected
from secure_fl.protocol.session import Opened, Session
from secure_fl.protocol.sums import Sum, Values
from secure_fl.storage.strike_book import StrikeBook


class SumReader:
    def __init__(self, book: StrikeBook, file: RecordFile, journal: Recorder) -> None:
        self.book, self._file, self._journal = book, file, journal
        self.failed_tag: FailedTag | None = None
        """The tag failure in this request; the next request resets it."""

    def can_open(self, session: Session, cohort: int | None) -> bool:
        usable = session.epoch.is_complete(cohort) and not session.halted
        return usable and not self.book.read().bans(_struck(session, cohort))

    def open(
        self, session: Session, sum_: Sum, parts: Parcel, own: Values | None, whole: bool
    ) -> Opened | str | None:
        """The verified sum, or why it is rejected, or None if it is left unopened."""
        struck, round_ = _struck(session, sum_.cohort), sum_.turn.round
        # Held throughout, so that runs side by side cannot each be sent a forgery of their own.
        with self.book.locked() as counts:
            if not self.can_open(session, sum_.cohort):
                return "banned" if counts.bans(struck) else None
            try:
                if own is None and session.name in session.epoch.members(sum_.cohort):
                    raise PeerError(f"the aggregator sent a sum without {session.name!r} in it")
                return session.open(sum_, parts, own, whole=whole)
            except SumRejected as error:
                # Stored before anything else happens, since timing alone can reveal it.
                banned = self.book.strike(struck).bans(struck)
                self._file.update(struck=True)
                self.failed_tag = FailedTag(cohort=sum_.cohort, banned=banned)
                self._journal.record(events.TagFailed(round=round_, **dict(self.failed_tag)))
                note(self.book.home, str(error))
                return "failed_tag"
            except PeerError as error:
                self.ignore(round_, error)
                return "invalid_sum"

    def strike_off(self, cohort: Sequence[str], round_: int) -> None:
        with self.book.locked():
            self.book.strike(cohort, ban=True)
        self._file.update(struck=True)
        self._journal.record(events.SumsDiffered(round=round_))
        note(
            self.book.home,
            f"Round {round_}: the sites of this cohort were given different sums, or one of them "
            "says so falsely. This site sums with them no more, until `secure-fl clear` is run.",
        )

    def ignore(self, round_: int, error: PeerError) -> None:
        """Log and journal a wrong message."""
        note(self.book.home, str(error))
        self._journal.record(events.Refused(round=round_, site=error.site, reason=str(error)))


def _struck(session: Session, cohort: int | None) -> tuple[str, ...]:
    """Whom a wrong sum counts against."""
    return ("*",) if cohort is None else session.epoch.roster.cohorts[cohort]
