"""A study that configures itself. `tally` counts patients into `bins`, and `plan` reads the sum."""
