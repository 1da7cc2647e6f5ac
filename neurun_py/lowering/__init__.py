"""From a config to a placement for each operation."""
