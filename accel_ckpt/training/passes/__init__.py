"""A live tensor's bytes on their way to a file, to a snapshot or to a digest, and back from a file."""
