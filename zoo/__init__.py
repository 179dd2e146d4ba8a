"""The model contract, metrics and the networks."""
