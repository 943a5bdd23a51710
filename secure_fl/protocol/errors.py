"""Errors that say whose fault it was. Their text is safe to leave a site."""

from secure_fl.errors import RunError


class ProtocolError(RunError):
    """A step of the protocol failed."""


class LocalError(ProtocolError):
    """This party tried a step that is not legal now. Nothing was sent."""


class PeerError(ProtocolError):
    """A message is wrong.

    `site` is whom it claims to be from, and None for the aggregator or an unreadable sender.
    The aggregator relays everything, so it can always make a site look at fault.
    """

    def __init__(self, message: str, site: str | None = None) -> None:
        super().__init__(message)
        self.site = site


class MismatchError(PeerError):
    """A site has another key, roster, configuration or initial weights. The study must stop."""


class SumRejected(PeerError):
    """A decrypted sum was wrong, and the site decrypts nothing more in this epoch.

    `cohort` is None for a sum over all sites.
    """

    def __init__(self, message: str, cohort: int | None = None) -> None:
        super().__init__(message)
        self.cohort = cohort
