"""Models that count: popularity, transitions, Item CF and content neighbours."""
