"""What a run needs besides weights and optimizer state, in order to go on exactly."""
