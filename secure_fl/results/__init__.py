"""A study's pooled results. A gate imports only `sums`, `names`, `withholding` and `release`."""
