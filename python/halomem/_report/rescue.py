"""Writes the report of a job that was killed, from what its trace has. See `live.begin`."""

import sys
from pathlib import Path

from halomem._messages import tell
from halomem._native import HalomemError
from halomem._report import command, live


def main() -> None:
    trace, output, spare = map(Path, sys.argv[1:])
    try:
        command.run(trace, output)
        tell(f"the job did not end in order; its report is in {output}")
    except HalomemError as error:
        tell(f"the job did not end in order, and left no report: {error}")
    finally:
        live.remove_traces(spare)


if __name__ == "__main__":
    main()
