"""Sequence networks: LightningModules with their heads and losses."""
