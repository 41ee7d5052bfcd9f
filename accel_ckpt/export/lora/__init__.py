"""Merging a LoRA adapter into its base, streamed."""
