"""Thin Ray shells around the site and the aggregator."""
