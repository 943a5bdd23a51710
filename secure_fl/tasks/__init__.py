"""What a model predicts, and how that is learnt and scored."""
