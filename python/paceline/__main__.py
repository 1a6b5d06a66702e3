"""The `paceline` command, also run as `python -m paceline`."""

import signal
import sys

from ._native import run_command


def main() -> int:
    """Run the command with this process's arguments, and return its exit code."""
    # Python's own handler would not run until the native command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
