"""Looking into checkpoints: summaries, statistics, differences, HTML and plots."""
