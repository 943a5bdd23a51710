"""What sites and the coordinator share: messages, codes, the transport and the host."""
