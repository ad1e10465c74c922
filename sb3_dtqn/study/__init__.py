"""Many runs: tuning, comparing and reporting."""
