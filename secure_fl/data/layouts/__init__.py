"""Finding a site's cases and patients in its folders and tables, and splitting them."""
