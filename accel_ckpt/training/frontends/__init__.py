"""What users call: the manager for Accelerate and the callback for Trainer."""
