"""Small messages between ranks, through torch's key-value store, and errors raised on all."""
