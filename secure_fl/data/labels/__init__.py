"""What a site's labels and mask values mean, as indices into the study's classes."""
