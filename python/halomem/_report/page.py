"""The report as one HTML file, from `page.html`. Its script holds no data."""

import functools
from typing import TYPE_CHECKING

from halomem._report import charts, figures, tables
from halomem._report.figures import Data
from halomem._report.units import printable

if TYPE_CHECKING:
    import jinja2

START = "<!doctype html><!-- halomem report -->"
# Laying out thousands of rows takes a browser seconds. Further rows are hidden, but still take part
# in sorting and filtering.
_ROWS_SHOWN = 200


def render(report: Data) -> str:
    budget = figures.budget(report["trace"], report["stats"])
    template = _environment().get_template("page.html")
    return template.render(
        report=report, budget=budget, charts=charts, tables=tables, rows_shown=_ROWS_SHOWN
    )


def render_inline(report: Data) -> str:
    """The page inside an iframe, so that its style and script don't affect a notebook."""
    frame = (
        '<iframe sandbox="allow-scripts" title="halomem report" srcdoc="{{ page|forceescape }}" '
        'style="width: 100%; height: 760px; border: 0"></iframe>'
    )
    return _environment().from_string(frame).render(page=render(report))


@functools.cache
def _environment() -> "jinja2.Environment":
    # Imported late: each process under `halomem run` loads this module, and few render a page.
    import jinja2

    return jinja2.Environment(
        loader=jinja2.PackageLoader("halomem._report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # HTML escaping leaves control characters that reorder text, so replace those. `Markup`
        # values are output of a template, and have been cleaned already.
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
