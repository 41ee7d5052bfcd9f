"""Work on checkpoints at rest: views in, files or reports out."""
