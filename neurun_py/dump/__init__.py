"""Views of a program: LIR text, JSON, DOT, a page, a profile and a trace."""
