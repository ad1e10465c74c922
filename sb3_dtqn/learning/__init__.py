"""Learning: TD targets and losses, the one update step, and the DTQN algorithm."""
