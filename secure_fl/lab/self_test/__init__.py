"""`secure-fl self-test`: whether training works on this machine's device."""
