"""The job's ranks: how they agree, and which of them share a disk or a batch."""
