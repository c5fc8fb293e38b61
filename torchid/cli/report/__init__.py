"""report.html: one page that needs no other file and no network."""

import base64
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from torchid.cli.findings import data_read


def render(summary: dict[str, Any], figures: dict[str, bytes]) -> str:
    """The page."""
    template = Environment(loader=PackageLoader(__name__, ""), autoescape=True).get_template("report.html")
    images = {part: base64.b64encode(image).decode() for part, image in figures.items()}
    return template.render(summary, title=Path(summary["file"]).name, read=data_read(summary), images=images)
