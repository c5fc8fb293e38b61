"""The fused scan, as far as a machine without a card can check it."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from torchid.neighbors.backends.scanning import torch_scan
from torchid.neighbors.fused import card_scan, objection, scan, trial
from torchid.neighbors.fused.trial import try_out

CPU, SHAPE = torch.device("cpu"), (20, 600, 8)
POINTERS = {"queries": "*fp16", "table": "*fp16", "minima": "*fp32", "scores": "*fp32"}
POINTERS |= {"chosen": "*i64", "members": "*i64"}


@pytest.fixture
def triton(device):
    if device.type == "cpu":
        pytest.skip("belongs to the GPU's tests")
    return pytest.importorskip("triton")


def test_the_kernels_equal_brute_force_under_the_interpreter(triton):
    root, env = Path(__file__).parents[2], {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-m", "tests.gpu.interpreted"], check=True, cwd=root, env=env)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_kernels_build_for_tensor_cores(triton, capability):
    from triton.backends.compiler import GPUTarget

    from torchid.neighbors.fused import kernels

    def build(kernel, settings):
        constants = {name: value for name, value in settings.items() if name.isupper()}
        signature = {
            name: "constexpr" if name.isupper() else POINTERS.get(name, "i32") for name in kernel.arg_names
        }
        # Torch aligns its allocations, which Triton sees at a launch.
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name in POINTERS}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        options = {name: value for name, value in settings.items() if name.islower()}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)

    sweep = build(kernels.block_minima, scan.SWEEP)
    assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in sweep.asm["ptx"]
    assert ".f32.f16.f16" in sweep.asm["ptx"]
    assert "cp.async.cg" in sweep.asm["ptx"]
    assert sweep.metadata.shared <= 2**16
    assert build(kernels.member_scores, scan.RESCORE).asm["cubin"]


def test_only_cards_get_the_fused_scan():
    assert card_scan(CPU) is torch_scan
    assert "NVIDIA" in objection(CPU)


def test_a_scan_that_differs_fails_or_is_slower_is_not_used():
    def wrong_scores(*job):
        scores, columns = torch_scan(*job)
        return scores + 1, columns

    def wrong_columns(*job):
        scores, columns = torch_scan(*job)
        return scores, (columns + 1) % SHAPE[1]

    def broken(*job):
        raise OSError("no C compiler")

    assert "differ" in try_out(wrong_scores, CPU, SHAPE)
    assert "differ" in try_out(wrong_columns, CPU, SHAPE)
    assert "no C compiler" in try_out(broken, CPU, SHAPE)


@pytest.mark.parametrize(("ticks", "used"), [(1, True), (3, False)])
def test_the_clock_decides_between_equal_scans(ticks, used, monkeypatch):
    readings = iter([0, ticks] * 3 + [0, 2] * 3)
    monkeypatch.setattr(trial, "time", SimpleNamespace(perf_counter=readings.__next__))
    assert (try_out(torch_scan, CPU, SHAPE) is None) == used
