"""Worker processes, on one machine or several."""
