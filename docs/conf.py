"""Sphinx's settings for `make docs`."""

import re

import torchid

project = "torchid"
release = torchid.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "py:obj"
# Two documented classes are called Lattice.
suppress_warnings = ["ref.python"]
templates_path = ["_templates"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True


def _skip_foreign(app, kind, name, member, skip, options):
    """Leave out the methods that scikit-learn and torch document."""
    own = (getattr(getattr(member, "fget", member), "__module__", None) or "").startswith("torchid")
    return skip or not own or name.endswith("_request")


def _escape_attributes(app, kind, name, value, options, lines):
    """In a shape such as ``(n_iter_,)``, the trailing underscore would make a link."""
    for number, line in enumerate(lines):
        if field := re.match(r"(:(?:vartype|type|rtype)[^:]*:)(.*)", line):
            lines[number] = field[1] + re.sub(r"_\b", r"\\_", field[2])


def _link_changelog(app, path, parent, content):
    content[0] = content[0].replace("](CHANGELOG.md)", "](docs/changelog.md)")


def setup(app):
    app.connect("include-read", _link_changelog)
    app.connect("autodoc-process-docstring", _escape_attributes, priority=600)
    app.connect("autodoc-skip-member", _skip_foreign)
