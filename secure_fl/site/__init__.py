"""Running a real site: reading its home, and giving its gate a job and a connection."""
