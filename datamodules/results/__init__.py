"""Files of recommendations and of answers."""
