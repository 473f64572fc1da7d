"""Our own operators, each with a reference in plain PyTorch. docs/kernels.md explains them."""
