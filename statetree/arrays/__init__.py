"""Arrays of any framework and any whereabouts, behind two protocols: kinds and sources."""
