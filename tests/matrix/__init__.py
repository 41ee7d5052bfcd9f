"""Set-ups crossed with backends and frontends: each cell is resumed, and compared with an unbroken stock run."""
