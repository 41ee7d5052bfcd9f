"""Files on a disk or a server: manifests, checksums, commits, locks and transfers."""
