"""What users call: the manager for Accelerate and DeepSpeed, and the callback for Trainer."""
