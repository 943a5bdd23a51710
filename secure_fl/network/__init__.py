"""What both ends of the HTTPS link share. docs/network.md gives the format."""
