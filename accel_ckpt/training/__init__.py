"""The live job. Only this package knows Accelerate and DeepSpeed."""
