from tests.audit.runs import private, real, rough  # noqa: F401
