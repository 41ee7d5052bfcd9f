"""The fault campaign: a kill or a full disk at each file-system operation of a save. `make faults` runs it whole."""
