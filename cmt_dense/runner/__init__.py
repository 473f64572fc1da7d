"""The Runner, and all that happens between a run's first step and its last."""
