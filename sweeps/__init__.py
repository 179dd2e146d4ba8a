"""Optuna studies over a function that they are handed."""
