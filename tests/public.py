"""The public names: those that the API reference lists."""

import pkgutil
import re
from pathlib import Path

PAGES = sorted((Path(__file__).parents[1] / "docs/api").glob("*.rst"))
NAMES = [name for page in PAGES for name in re.findall(r"^   ~(torchid\S+)$", page.read_text("utf-8"), re.M)]


def resolve(name):
    return pkgutil.resolve_name(name)
