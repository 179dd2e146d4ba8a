"""Boosted trees, and their ensemble."""
