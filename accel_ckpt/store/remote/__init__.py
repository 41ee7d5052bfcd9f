"""Checkpoints behind a URL: buckets, web servers, transfers and the mirror."""
