"""Models made of models: blends and bags."""
