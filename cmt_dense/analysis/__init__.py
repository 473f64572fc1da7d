"""Measuring models: cost, speed and memory."""
