"""LIGHTYEAR: which cohort means a site accepts."""
