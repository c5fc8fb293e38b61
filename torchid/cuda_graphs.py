"""Launching the body of a loop: plain calls on the CPU, a CUDA graph on the GPU."""

from collections.abc import Callable

import torch


class CudaGraphStep:
    """Calls ``step`` once per call; on CUDA, after a few plain calls, by replaying a captured graph.

    ``step`` must read and write, in place, tensors that outlive it. It must keep its shapes, never wait for
    the host, draw only from ``generator``, and depend on no Python value that changes between calls.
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
        self._plain_calls = plain_calls
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._device.type != "cuda" or self._plain_calls > 0:
            self._plain_calls -= 1
            self._step()
            return
        with torch.cuda.device(self._device):
            if self._graph is None:
                self._graph = self._capture()
            self._graph.replay()

    def _capture(self) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would also empty the allocator's cache, which costs more than a short loop.
        graph = torch.cuda.CUDAGraph()
        if self._generator is not None:
            graph.register_generator_state(self._generator)
        stream = torch.cuda.Stream()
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
