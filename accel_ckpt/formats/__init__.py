"""Bytes to view: one reader for each format that training libraries write."""
