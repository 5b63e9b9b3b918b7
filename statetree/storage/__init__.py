"""Disks and buckets: reading, writing and the commit."""
