"""A run's checkpoints: which they are, which one resumes, and which may go. Jobs and commands ask it alike."""
