"""Turning cases into the network's input, and keeping the result for later rounds."""
