"""HTTPS between a coordinator and sites that only dial out. docs/network.md gives the format."""
