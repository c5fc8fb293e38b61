"""report.html: one page to explore, which needs no other file and no network."""

import base64
import hashlib
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment

from torchid.cli.findings import data_read
from torchid.cli.fitting import Fits
from torchid.cli.preparation import Prepared
from torchid.cli.report.payload import payload


def render(summary: dict[str, Any], data: Prepared, fits: Fits, points: pd.DataFrame) -> str:
    """The page."""
    # Only Bokeh's JavaScript is needed, and importing its Python would take half a second.
    bokeh = Path(find_spec("bokeh").origin).parent / "server/static/js"  # type: ignore[union-attr, arg-type]
    own = files(__name__)
    scripts = [
        file.read_text("utf-8")
        for file in (bokeh / "bokeh.min.js", bokeh / "bokeh-api.min.js", own / "report.js")
    ]
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        (own / "report.html").read_text("utf-8")
    )
    return template.render(
        summary,
        title=Path(summary["file"]).absolute().name if summary["file"] != "-" else "standard input",
        read=data_read(summary),
        payload=payload(summary, data, fits, points),
        style=(own / "report.css").read_text("utf-8"),
        scripts=scripts,
        # The browser runs these scripts and no other, whatever a user's text might smuggle in.
        hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )
