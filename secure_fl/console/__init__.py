"""`secure-fl console`: a site's home, or a coordinator's folder, in the browser."""
