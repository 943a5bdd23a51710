"""Attacks that measure what a model reveals about its training patients."""
