"""Writing files atomically, and reading versioned ones."""
