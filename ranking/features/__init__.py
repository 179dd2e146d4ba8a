"""What the ranker knows of a candidate. A feature is one function under `registry.feature`."""
