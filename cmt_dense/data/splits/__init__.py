"""Finds, chooses and holds out the splits of a data set."""
