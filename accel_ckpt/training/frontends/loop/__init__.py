"""What a manager needs for a loop that the script has written itself, on an Accelerator or an engine."""
