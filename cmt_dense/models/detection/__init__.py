"""The light neck and heads of our own detectors."""
