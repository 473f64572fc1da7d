"""Writes predictions into a folder."""
