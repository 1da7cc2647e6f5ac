"""What compiling ends in, and all that running needs: plain data, which `encoding` turns into bytes and back.

Only the compiler makes an executable, and nobody changes one. docs/executables.md describes the format.
"""
