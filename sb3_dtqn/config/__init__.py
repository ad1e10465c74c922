"""From a YAML file, flags or keywords to one typed and checked value, the ``RunSpec``."""
