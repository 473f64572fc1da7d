"""The `train` and `pretrain` commands, which turn data, a config and options into a run."""
