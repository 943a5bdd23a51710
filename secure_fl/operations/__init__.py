"""The operator's commands around a study: approving it, checking it and following it."""
