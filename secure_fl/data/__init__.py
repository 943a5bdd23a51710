"""Reading a site's images."""
