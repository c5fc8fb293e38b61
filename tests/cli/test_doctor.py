"""``torchid doctor`` passes on a sound machine, and names what fails on another."""

import pytest

from torchid.cli import doctor, main


@pytest.fixture(autouse=True)
def small_jobs(monkeypatch):
    monkeypatch.setitem(doctor._LARGE, "cpu", 600)


@pytest.mark.slow
def test_every_check_passes(device, capsys):
    assert doctor.run([device]) == 0
    assert capsys.readouterr().out.count("  ok   ") == 10


def test_wrong_distances_and_errors_fail(monkeypatch, capsys):
    knn = doctor.knn
    monkeypatch.setattr(doctor, "knn", lambda X, *settings: knn(X.bfloat16(), *settings))
    monkeypatch.setattr(doctor, "_segments", lambda device: 1 / 0)
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "FAIL noise" in printed
    assert "FAIL Hidalgo: ZeroDivisionError" in printed
    assert "ok   elastic map" in printed
