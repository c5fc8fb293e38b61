"""Every public name documents its parameters and attributes, with an example that runs."""

import dataclasses
import doctest
import inspect

import matplotlib.pyplot as plt
import pytest
import torch
from numpydoc.docscrape import NumpyDocString

import torchid
from tests.public import NAMES, resolve


def entries(value, section):
    found = NumpyDocString(inspect.getdoc(value) or "")[section]
    assert [entry.name for entry in found if not entry.desc] == [], f"no description in {section}"
    return {name.strip(" *\\") for entry in found for name in entry.name.split(",")}


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def methods(kind):
    """The public methods that torchid defines. scikit-learn writes the ``set_*_request`` ones."""
    found = (
        inspect.getmembers(kind, lambda x: inspect.isroutine(x) and callable(x))
        if inspect.isclass(kind)
        else []
    )
    return [
        method
        for name, method in found
        if name[0] != "_" and not name.endswith("_request") and "torchid" in getattr(method, "__module__", "")
    ]


def test_the_reference_lists_every_top_level_name():
    assert {f"torchid.{name}" for name in torchid.__all__} <= set(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_every_parameter_and_attribute_is_documented(name):
    value = resolve(name)
    attributes = entries(value, "Attributes")
    if hasattr(value, "_saved"):
        assert {x for kind in value.__mro__ for x in vars(kind).get("_saved", "").split()} <= attributes
        assert entries(value, "Parameters") == parameters(value)
    elif dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        assert parameters(value) <= attributes | entries(value, "Parameters")
    elif not (inspect.isclass(value) and issubclass(value, Exception)):
        assert entries(value, "Parameters") == parameters(value)
    for method in methods(value):
        assert inspect.getdoc(method), method
        assert entries(method, "Parameters") == parameters(method), method


@pytest.mark.parametrize("name", NAMES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    value, report = resolve(name), []
    assert ">>>" in "\n".join(NumpyDocString(inspect.getdoc(value))["Examples"])
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for owner in [value, *methods(value)]:
            example = doctest.DocTestParser().get_doctest(inspect.getdoc(owner) or "", {}, name, None, None)
            runner.run(example, out=report.append)
    plt.close("all")
    assert not runner.failures, "".join(report)
