"""A trained model as files, and predicting with it."""
