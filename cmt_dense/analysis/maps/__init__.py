"""Loads the model whose receptive fields or attention are drawn, and follows its maps."""
