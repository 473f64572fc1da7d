"""Labels in memory, whichever format they were read from."""
