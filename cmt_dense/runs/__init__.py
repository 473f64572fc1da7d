"""What a run stores: its folder, its config, its record and its checkpoints."""
