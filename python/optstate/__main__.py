"""`python -m optstate`: the command line, with the client for buckets."""

import os
import signal
import sys
import warnings

from optstate import _native


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"optstate: warning: {message}", file=sys.stderr)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGPIPE):  # as in the program, which Python's handlers would not stop
        signal.signal(number, signal.SIG_DFL)
    warnings.showwarning = _show_warning
    sys.exit(_native.run_command((b"optstate", *map(os.fsencode, sys.argv[1:]))))
