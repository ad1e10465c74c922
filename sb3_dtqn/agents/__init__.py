"""From a ``RunSpec`` or an agent's file to a model in its environment."""
