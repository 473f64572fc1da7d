"""From data, a config and options to a finished run."""
