"""One restore: match, plan the reads, read, put back. Start at restore.py."""
