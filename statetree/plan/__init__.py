"""Pure planning: what a checkpoint holds, who writes which object, what fills which array."""
