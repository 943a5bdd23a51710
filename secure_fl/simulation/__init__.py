"""A whole study on one machine, with simulated faults and scanner differences."""
