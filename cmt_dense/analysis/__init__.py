"""Studies models: their cost, speed, memory, attention, receptive fields and scaling."""
