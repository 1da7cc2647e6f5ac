"""TOSA 1.0: its operators as data, the mapping from our operations to them, and the way into a file."""
