"""What is held out, and how it is scored."""
