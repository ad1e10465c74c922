"""All that knows what an earlier release stored. It imports no other part of the package, so any part can use it."""
