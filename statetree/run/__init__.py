"""`Run`: the numbered checkpoints of one training run, their retention, and signals."""
