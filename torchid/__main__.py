"""``python -m torchid``."""

import sys

from torchid.cli import main

if __name__ == "__main__":
    sys.exit(main())
