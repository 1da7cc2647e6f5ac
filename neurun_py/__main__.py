import sys

from neurun_py.cli import main

if __name__ == "__main__":
    sys.exit(main())
