"""A checkpoint at rest: finding it, the models that it holds, and checking its files."""
