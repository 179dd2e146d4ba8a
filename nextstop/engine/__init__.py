"""What a fit runs in: the context, the trainer, the leaderboard and a sweep's trials."""
