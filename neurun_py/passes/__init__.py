"""Graph rewrites: one small engine, and one rule or family of rules a file."""
