"""A run on disk, and the object that answers from it."""
