"""What both ends of the HTTPS link share. docs/network.md explains the design."""
