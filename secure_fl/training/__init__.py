"""A site's learner: local training, and screening and merging what its peers learnt."""
