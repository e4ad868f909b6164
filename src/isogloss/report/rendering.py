"""Filling in a page's template."""

from pathlib import Path
from typing import Any

import jinja2

from isogloss.formats.files.outputs import open_atomic_output

HTML_SUFFIXES = (".html", ".htm")


def write_page(template: str, path: Path, **values: Any) -> None:
    """Render `template` with `values`, which are HTML-escaped, to the self-contained page `path`."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("isogloss.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template(template).render(**values)
    with open_atomic_output(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
