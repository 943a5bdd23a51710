"""What runs outside the hospitals: the driver and the aggregator. It sees only ciphertexts."""
