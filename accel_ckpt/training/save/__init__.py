"""A save: stage, write, commit, unsharded copy, mirror, prune."""
