"""Lines for the user, on the standard error that a job's ranks share."""

import sys


def tell(message: object) -> None:
    # `print` writes the line's end separately, and another rank's line could come between.
    sys.stderr.write(f"halomem: {message}\n")
