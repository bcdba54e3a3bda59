"""Writes the report of a job that was killed, from what its trace has. See `live.begin`."""

import sys
from pathlib import Path

from halomem._messages import tell
from halomem._native import HalomemError
from halomem._report import command, live


def main() -> None:
    trace, spare, *outputs = map(Path, sys.argv[1:])
    for output in outputs:
        try:
            command.run(trace, output)
            tell(f"the job did not end in order; its report is in {output}")
        except HalomemError as error:
            has_trace = trace.is_file() and trace.stat().st_size > 0
            problem = live.how_to_retry(error, trace, output) if has_trace else error
            tell(f"the job did not end in order, and left no report: {problem}")
            if has_trace:
                return
    live.remove_traces(spare)


if __name__ == "__main__":
    main()
