"""The Runner, with the loops, hooks and checkpoints that it uses during a run."""
