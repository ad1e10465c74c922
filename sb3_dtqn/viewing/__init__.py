"""A trained agent outside training: videos, its attention, and ONNX."""
