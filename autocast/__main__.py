"""The program behind ``python -m autocast``."""

import sys

if __name__ == "__main__":
    # Python searches the current folder first, so a user's statistics.py would replace the standard module.
    if not sys.flags.safe_path:
        current_folder = sys.path.pop(0)
        sys.path.append(current_folder)

    from autocast.cli import main

    sys.exit(main())
