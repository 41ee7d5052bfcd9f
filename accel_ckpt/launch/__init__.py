"""accel_ckpt for scripts that do not know of it: `install` and `accel-ckpt run`."""
