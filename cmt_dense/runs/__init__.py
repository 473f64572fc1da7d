"""Reads and writes what a run stores: its folder, config, record and checkpoints."""
