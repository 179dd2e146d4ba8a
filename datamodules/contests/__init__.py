"""Each contest's layout: its files, its splits and its scores."""
