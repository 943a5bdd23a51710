"""What runs in a hospital, with its images and keys."""
