"""Comparisons and benchmarks, for researchers. Nothing that a hospital runs imports them."""
