"""Live objects, such as modules and optimizers, and how they become pytrees."""
