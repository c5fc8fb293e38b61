"""A pytest plugin for `--device simulated`: a second device that keeps CUDA's rules and computes on the CPU.

It takes torchid through its GPU branches with real data. It refuses tensors and generators of the wrong
device, adds atomically in a random order, rounds products under TF32 and autocast, and replays a captured
step from its recorded operations alone. It says nothing about speed, or about CUDA's own kernels.
"""

import math
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

from torchid import cuda_graphs
from torchid.distributed import gather_objects

NAME = "simulated"
SEGMENT = 20 * 2**20
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
INDEXING = {"index", "index_put", "_index_put_impl"}
# Besides those that torch tags as depending on the data, these read an error code.
CHECKED = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_pinv"}


def mapped(kind, function, value):
    """Torch's `tree_map_only` for the containers that operations take, in a tenth of its time."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(kind, function, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([mapped(kind, function, item) for item in value])
    return value


def leaves(value):
    """The tensors in such containers."""
    found = []
    mapped(torch.Tensor, found.append, value)
    return found


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    # It shares the CPU's global generator.
    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)


def _autocast(operation, *args, **kwargs):
    def lowered(tensor):
        return tensor if tensor.dtype == torch.float64 else tensor.to(torch.get_autocast_dtype(NAME))

    with torch.autocast(NAME, enabled=False):
        return operation(*mapped(torch.Tensor, lowered, args), **kwargs)


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)
ALL_OPERATIONS, ATEN = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
ALL_OPERATIONS.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for product in (*PRODUCTS - {"dot"}, "matmul", "linear"):
    ATEN.impl(product, partial(_autocast, getattr(torch.ops.aten, product).default), "AutocastPrivateUse1")


class OnDevice(torch.Tensor):
    """A tensor of the device, whose values are in ``host``."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        changed = host.is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(host.is_inference()) if changed else nullcontext():
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=DEVICE
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return CARD.__torch_dispatch__(operation, types, args, kwargs)

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return OnDevice, (self.host.clone(),), {"requires_grad": self.requires_grad}

    def __setstate__(self, state):
        self.requires_grad_(state["requires_grad"])

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a tensor of the device to numpy")
        return self.cpu().numpy(force=True)


class DeviceGenerator(torch.Generator):
    device = DEVICE


class Generators(type):
    """Stands in for the class `torch.Generator`, which knows no devices written in Python."""

    def __instancecheck__(cls, value):
        return isinstance(value, DeviceGenerator.__base__)

    def __call__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == NAME else DeviceGenerator.__base__(device)


class Draws(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        generator = (kwargs or {}).get("generator")
        if generator is not None and generator.device.type != result.device.type and not result.is_meta:
            raise RuntimeError(
                f"{function.__name__} on {result.device} got a generator of {generator.device}"
            )
        return result


class Card(TorchDispatchMode):
    """Runs the device's operations, and records them on ``tape`` while a graph is being captured.

    ``counts`` holds the number of launches and of waits, and the products' multiply-adds by dtype.
    """

    def __init__(self):
        super().__init__()
        self.tape = None
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = leaves((args, kwargs))
        resident = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
        target = kwargs.get("device") or next((x for x in args if isinstance(x, torch.device)), None)
        if not resident and getattr(target, "type", None) != NAME:
            return operation(*args, **kwargs)
        if (key := _composite_key(operation)) is not None:
            with self:
                return operation._op_dk(key, *args, **kwargs)

        name = operation.overloadpacket.__name__.removesuffix("_")
        stays = target.type == NAME if target else name != "copy" or isinstance(args[0], OnDevice)
        waits = _waits(operation, name, args, kwargs, tensors) or not stays
        if waits and self.tape is not None:
            raise RuntimeError(f"{operation} waits for the device while a graph is being captured")
        args, kwargs = mapped(OnDevice, lambda tensor: tensor.host, (args, kwargs))
        if target and stays:
            kwargs["device"] = "cpu"
        launched = not (operation.is_view or torch.Tag.inplace_view in operation.tags or "empty" in name)
        result = _compute(operation, name, args, kwargs)
        self.counts["launches"] += launched and name != "_unsafe_view"
        self.counts["waits"] += waits
        if name in PRODUCTS:
            factor = [x for x in args if isinstance(x, torch.Tensor)][-2]
            self.counts[factor.dtype] += result.numel() * factor.shape[-1]
        if launched and self.tape is not None:
            self.tape.append((operation, name, *mapped(torch.Tensor, _alias, (args, kwargs, result))))

        def placed(host):
            tensor = resident.get(id(host)) if operation._schema.is_mutable else None
            if tensor is None:
                return OnDevice(host)
            if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                tensor.data = OnDevice(host)
            return tensor

        return mapped(torch.Tensor, placed, result) if stays else result


CARD = Card()


@cache
def _composite_key(operation):
    """The dispatch key of the kernel that makes an operation of others, if it has one."""
    keys = torch._C.DispatchKey
    key = (
        keys.CompositeExplicitAutograd if operation.namespace == "torchid" else keys.CompositeImplicitAutograd
    )
    return key if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key) else None


def _alias(tensor):
    """The same memory, in a shape that later in-place views leave alone."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def _waits(operation, name, args, kwargs, tensors):
    """Whether the host would wait. Raises where CUDA would refuse the operands."""
    foreign = [tensor for tensor in tensors if not isinstance(tensor, OnDevice)]
    indices = [index for index in args[1] if index is not None] if name in INDEXING else []
    if name in ("copy", "_to_copy") or name.endswith("_like") or name.startswith("new_"):
        return bool(foreign) and "copy" in name
    operands = [tensor for tensor in foreign if tensor.ndim and not any(tensor is index for index in indices)]
    if operands or (operation._schema.is_mutable and foreign and foreign[0] is args[0]):
        raise RuntimeError(f"{operation} got tensors of two devices")
    if name in PRODUCTS and not args[1].is_floating_point():
        raise RuntimeError(f"CUDA has no {name} of {args[1].dtype}")
    if name == "_linalg_eigh" and args[0].shape[:-2].numel() >= 32_000:
        raise RuntimeError("cuSOLVER refuses so large a batch")
    if name in ("median", "nanmedian") and len(args) > 1 and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"CUDA has no deterministic {name} along an axis")
    if name == "_cdist_forward" and args[0].shape[:-1].numel() * args[1].shape[-2] > 2**24:
        raise RuntimeError("ROCm's cdist fails past 2^24 outputs")
    if indices:
        return any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices)
    unknown = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operation.tags)
    return name in CHECKED or (bool(unknown) and kwargs.get("output_size") is None)


def _compute(operation, name, args, kwargs):
    if operation is torch.ops.aten.bmm.dtype:
        if torch.backends.cuda.matmul.allow_fp16_accumulation:
            raise RuntimeError("bmm with out_dtype does not support allow_fp16_accumulation")
        return torch.bmm(args[0].float(), args[1].float())
    if (
        name in PRODUCTS
        and args[1].dtype == torch.float32
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
    ):
        first = len(args) - 2
        args = (*args[:first], *((x.view(torch.int32) & ~0x1FFF).view(x.dtype) for x in args[first:]))
    if name in ("index_add", "scatter_add", "scatter_reduce") and args[2].ndim:
        into, dim, index, source, *rest = args
        axis = 0 if name == "index_add" else dim
        order = torch.from_numpy(np.random.default_rng().permutation(index.shape[axis]))
        args = (into, dim, index.index_select(axis, order), source.index_select(dim, order), *rest)
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        return operation(*args, **kwargs)


class Pools:
    """The graphs' private memory. As on CUDA, a dead graph's stays reserved until the cache is emptied."""

    def __init__(self):
        self.sizes, self.room = {}, math.inf

    def reserved(self):
        return sum(self.sizes.values())

    def empty_cache(self):
        assert CARD.tape is None, "the cache can't be emptied during a capture"
        self.sizes = {graph: size for graph, size in self.sizes.items() if graph() is not None}


POOLS = Pools()


class Graph:
    """`torch.cuda.CUDAGraph` as a list of operations. Recording them stands for the first replay."""

    def register_generator_state(self, generator):
        self.generator = generator

    def capture_begin(self, capture_error_mode):
        if CARD.tape is not None:
            raise RuntimeError("another graph is being captured")
        if POOLS.reserved() + SEGMENT > POOLS.room:
            raise torch.OutOfMemoryError("no room for the graph's pool")
        POOLS.sizes[weakref.ref(self)] = SEGMENT
        self.tape = CARD.tape = []
        self.has_run = True

    def capture_end(self):
        CARD.tape = None

    def replay(self):
        tape, self.has_run = () if self.has_run else self.tape, False
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
            for operation, name, args, kwargs, recorded in tape:
                results = leaves(_compute(operation, name, args, kwargs))
                for old, new in zip(leaves(recorded), results, strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _stream(priority=0):
    return SimpleNamespace(wait_stream=lambda other: None)


# What `torchid.cuda_graphs` finds in place of `torch`.
TORCH_FOR_GRAPHS = SimpleNamespace(
    inference_mode=torch.inference_mode,
    cuda=SimpleNamespace(
        CUDAGraph=Graph,
        Stream=_stream,
        current_stream=_stream,
        stream=nullcontext,
        device=nullcontext,
        memory_reserved=POOLS.reserved,
        empty_cache=POOLS.empty_cache,
    ),
)


def _communicated(tensor):
    if not isinstance(tensor, OnDevice) or not tensor.is_contiguous() or tensor.dtype == torch.int16:
        raise RuntimeError(f"NCCL can't send this {tensor.dtype} tensor of {tensor.device}")
    return tensor.host


def _as_nccl(collective):
    """A gloo collective that takes only what NCCL would, and the same on every rank."""

    def checked(*operands, group):
        operands = mapped(torch.Tensor, _communicated, operands)
        mine = [collective.__name__, *((x.dtype, x.shape) for x in leaves(operands))]
        if any(theirs != mine for theirs in gather_objects(mine, group)):
            raise RuntimeError(f"The ranks disagree on {mine}")
        return collective(*operands, group=group)

    return checked


@contextmanager
def simulating():
    # Torch's compiler, which custom operations import, needs the real `torch.Generator` while it loads.
    import torch._dynamo

    torch._C._set_only_lift_cpu_tensors(True)
    one_thread, transfer = torch.autograd.set_multithreading_enabled(False), dist.P2POp
    with pytest.MonkeyPatch.context() as patch, one_thread, CARD, Draws():
        patch.setattr(torch, "Generator", Generators("Generator", (), {}))
        patch.setattr(cuda_graphs, "torch", TORCH_FOR_GRAPHS)
        patch.setattr(cuda_graphs, "_CAPTURABLE", NAME)
        patch.setattr("torchid.cli.arguments._device", str)
        patch.setattr(dist, "all_reduce", _as_nccl(dist.all_reduce))
        patch.setattr(dist, "all_gather", _as_nccl(dist.all_gather))
        patch.setattr(dist, "P2POp", lambda move, x, **peer: transfer(move, _communicated(x), **peer))
        yield


simulation = pytest.fixture(scope="session", autouse=True, name="simulation")(simulating.__wrapped__)


def pytest_collection_modifyitems(items):
    # Torch compiles nothing under a dispatch mode.
    items[:] = [item for item in items if "device" in item.fixturenames and "compiles" not in item.name]
