"""`CheckpointCallback`, and the files of Trainer's checkpoints."""
