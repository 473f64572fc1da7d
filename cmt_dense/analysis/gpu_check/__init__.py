"""The checks of `tools/gpu_check.py`. Each runs in its own process, so none can stop the rest."""
