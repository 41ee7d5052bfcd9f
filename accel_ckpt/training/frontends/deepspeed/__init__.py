"""A DeepSpeed engine without an Accelerator."""
