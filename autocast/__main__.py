"""``python -m autocast``."""

import sys

from autocast.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
