"""What `tools/gpu_check.py` runs. Each part is a process of its own, so none can stop the rest."""
