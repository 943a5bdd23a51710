"""`secure-fl bench`: time, traffic and memory."""
