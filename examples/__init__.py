"""Short programs that use sb3_dtqn. Run one as a script."""
