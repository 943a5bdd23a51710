"""A site's jobs: they hold the images, the models and the device, and never a key."""
