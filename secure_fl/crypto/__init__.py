"""Packing, masks, tags, keys and BFV encryption."""
