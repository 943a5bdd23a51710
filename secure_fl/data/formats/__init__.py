"""Reading and writing image and mask files. `files` calls the module for each format."""
