"""Counting retrievers, candidate features, boosted rankers and blends."""
