"""The study configuration."""
