"""The errors that a caller may want to catch.

A message names the place, the cause and the remedy. It never holds a key or a weight.
"""

__all__ = ["ConfigError", "DataError", "InputError", "RunError", "SecureFLError"]


class SecureFLError(Exception):
    """Base of every error raised on purpose. The command exits 1."""


class InputError(SecureFLError):
    """Something the user supplied is wrong. The command exits 2."""


class ConfigError(InputError):
    """The configuration is wrong, or cannot be honoured. Never names a patient or an image."""


class DataError(InputError):
    """A site's data is wrong. May name files and patients, so its text must stay at the site."""


class RunError(SecureFLError):
    """A study could not go on."""


class RunStopped(RunError):
    """A study stopped, and the message already says how to take it up again."""
