"""FSDP1 and FSDP2, in Accelerate's files."""
