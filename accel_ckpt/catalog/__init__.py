"""A run's checkpoints: which they are, which one to resume, and which may be deleted. Jobs and commands share it."""
