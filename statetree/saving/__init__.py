"""One save: capture, flatten, plan the writes, write, commit. Start at save.py."""
