"""The pieces that the encoder and the batches are made from."""
