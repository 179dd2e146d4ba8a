"""The item graph and its random walks."""
