"""The `hpctool` command."""

import gc
import os
import sys


def main() -> None:
    if sys.argv[1:] in (["--help"], ["-h"]):
        _print_overview()
        return
    # Imports make many objects and no garbage. Sweeping them, on the way and again at exit, would
    # take a tenth of a quick command's time.
    gc.set_threshold(50_000)
    try:
        from hpctool.cli.group import run

        status = run()
    except KeyboardInterrupt:  # On a slow shared disk, the imports leave time for it.
        status = 130
    gc.freeze()
    sys.exit(status)


def _print_overview() -> None:
    """Importing click would take longer than starting Python does."""
    from hpctool.cli.overview import page

    try:
        os.write(1, f"{page()}\n".encode())
    except OSError:  # A closed pipe.
        sys.exit(1)
