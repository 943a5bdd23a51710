"""Stands before the real library on every test process's path. See `tests.surroundings`."""

raise ModuleNotFoundError("No module named 'transformers'", name="transformers")
