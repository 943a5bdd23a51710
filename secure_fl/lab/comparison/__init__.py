"""`secure-fl compare`: our training beside published methods, which see models in the clear."""
