"""The item table: content vectors, titles and dates."""
