"""One rank's files of one save, written at once or from a snapshot."""
