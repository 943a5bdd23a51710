"""Verifying a run's records."""
