"""Predicts with a trained model, and exports it."""
