"""The model contract, the sequence networks and the item-vector models."""
