"""Sphinx's settings for `make docs`."""

import torchid

project = "torchid"
release = torchid.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "py:obj"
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


def setup(app):
    app.connect("autodoc-skip-member", _skip_foreign)
