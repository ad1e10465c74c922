"""The RL Zoo: packaged configs, and one resumable run in one folder."""
