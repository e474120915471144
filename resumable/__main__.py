"""`python -m resumable`."""

import sys

from resumable.cli.main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
