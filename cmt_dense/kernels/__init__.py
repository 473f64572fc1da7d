"""Operators of our own, each beside its twin in plain PyTorch. docs/kernels.md explains them."""
