"""`CheckpointManager`, and the files of `Accelerator.save_state`."""
