"""A run's folder: manifests, commits, retention and remote copies."""
