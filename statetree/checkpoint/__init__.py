"""save, restore, load and open: the few lines that join the plan, the store and the ranks."""
