"""A job on an Accelerator, and the files of `Accelerator.save_state`."""
