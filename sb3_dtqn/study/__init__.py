"""Making many runs: a comparison, or a search for settings."""
