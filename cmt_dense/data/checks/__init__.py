"""What can be wrong with each kind of labels, and the report of `check`."""
