"""Extra saves into a fast folder. Each is a short cut from one of the run's checkpoints, and no part of the run."""
