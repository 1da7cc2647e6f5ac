"""Elementwise operations with broadcasting, a chain of them in one pass."""
