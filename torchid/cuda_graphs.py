"""Launching the body of a loop: plain calls on the CPU, a CUDA graph on the GPU."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable

import torch

_CAPTURABLE = "cuda"
# Each capture takes a memory pool of its own, which outlives its graph until torch's cache is emptied.
# Emptying it costs more than a short loop, so that waits until the pools have taken this many bytes.
_MOST_POOLED = 2**27

_capturing = threading.Lock()
_pooled: Counter[torch.device] = Counter()


class CudaGraphStep:
    """Calls ``step`` once per call; on CUDA, after a few plain calls, by replaying a captured graph.

    ``step`` must read and write, in place, tensors that outlive it. It must keep its shapes, never wait for
    the host, draw only from ``generator``, and depend on no Python value that changes between calls.
    Where no graph can be had, the calls stay plain.
    """

    def __init__(
        self,
        step: Callable[[], object],
        device: torch.device,
        generator: torch.Generator | None = None,
        plain_calls: int = 2,
    ) -> None:
        self._step, self._device, self._generator = step, device, generator
        # The plain calls let libraries create their handles and workspaces, which capture forbids.
        self._plain_calls = plain_calls if device.type == _CAPTURABLE else -1
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._plain_calls == 0:
            self._graph = self._try_to_capture()
        self._plain_calls -= 1
        if self._graph is None:
            self._step()
            return
        with torch.cuda.device(self._device):
            self._graph.replay()

    def _try_to_capture(self) -> torch.cuda.CUDAGraph | None:
        with _capturing, torch.cuda.device(self._device):
            if _pooled[self._device] > _MOST_POOLED:
                torch.cuda.empty_cache()
                del _pooled[self._device]
            reserved = torch.cuda.memory_reserved()
            try:
                return self._capture()
            except RuntimeError as error:
                # A capture can't reclaim cached memory, so a plain call may fit where this did not.
                message = f"Running without a CUDA graph, which is slower. The capture failed with: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                return None
            finally:
                _pooled[self._device] += torch.cuda.memory_reserved() - reserved

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        if self._generator is not None:
            graph.register_generator_state(self._generator)
        # Torch hands out its streams in turn, and work that another thread put on this one would be captured.
        # Programs seldom ask for those of high priority.
        stream = torch.cuda.Stream(priority=-1)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # This may allocate generator state that graphs captured outside inference mode go on to use.
            with torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph
