"""Helpers that know nothing of events: arrays, hashes, threads and files."""
