"""FCA and plain averaging: how accepted means enter a site's model."""
