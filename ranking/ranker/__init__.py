"""The two-stage ranker: sources propose candidates, and boosters order them."""
