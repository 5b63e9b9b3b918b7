"""Pure geometry: which rank holds which box of an array."""
