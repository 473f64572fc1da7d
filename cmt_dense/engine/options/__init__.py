"""Applies a command's options to a config."""
