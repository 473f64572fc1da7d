"""Finding and reading data sets."""
