"""Runs sites and the aggregator as Ray actors. The only package that imports Ray."""
