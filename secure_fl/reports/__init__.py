"""The pages of the plan, the audit and the run report."""
