"""The secure-aggregation protocol, free of I/O, torch and Ray."""
