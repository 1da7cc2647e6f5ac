"""Fourier transforms: `kernel` transforms a vector of lines at a time, and `rule` builds any length from that."""
