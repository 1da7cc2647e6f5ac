"""What compiling ends in, and all that running needs: plain data."""
