"""Removing checkpoints, and cutting them down to their weights."""
