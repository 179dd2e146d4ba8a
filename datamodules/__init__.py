"""Files to events, events to folds, folds to batches."""
