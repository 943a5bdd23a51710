"""What parties keep on disk: homes, policies, journals, checkpoints and summaries."""
