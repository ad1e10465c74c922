"""Uses of a trained agent outside training: videos, attention maps and export."""
