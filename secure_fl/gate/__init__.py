"""A site's gate: it holds the keys, the ledger and the connection, and decides what may leave."""
