"""The fault campaign: a kill or a full disk at each file-system operation of a save. `make faults` runs it whole."""

IN_MEMORY = "/dev/shm"
"""A kill cannot tell whether data was flushed, so waiting for a disk would show nothing more."""
