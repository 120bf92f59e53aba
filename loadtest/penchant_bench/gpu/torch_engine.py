"""PyTorch as an engine, eager or as a captured CUDA graph."""

import sys
from collections.abc import Callable

import numpy as np
import torch

from penchant.engines.base import Engine, Scored
from penchant_train.export.graphs import for_serving
from penchant_train.models.network import Network


class TorchEngine(Engine):
    """The torch network behind the same `Model`, so that all contenders pay the same for ids and copies."""

    name = "torch"

    def __init__(self, network: Network, device: str, capture: bool) -> None:
        self.device, self._capture = device, capture
        self._network = for_serving(network).to(device)
        self._graphs: dict[tuple[int, int], Callable[..., torch.Tensor]] = {}

    def encode(self, history: np.ndarray, profile: np.ndarray) -> tuple[np.ndarray, ...]:
        """Nothing yet: one graph holds the whole model."""
        return history[None], np.array([[len(history)]]), np.array(profile[None, None])

    def tile(self, steps: int) -> int:
        return sys.maxsize

    @torch.no_grad()
    def score(self, state: tuple[np.ndarray, ...], candidates: np.ndarray, explain: bool) -> Scored:
        inputs = [torch.from_numpy(array) for array in (*state, candidates[None])]
        if self._capture:
            shape = state[0].shape[1], len(candidates)
            if shape not in self._graphs:
                self._graphs[shape] = self._captured(inputs)
            logits = self._graphs[shape](inputs)
        else:
            logits = self._logits(*(tensor.to(self.device) for tensor in inputs))
        return Scored(logits[0].cpu().numpy(), None)

    def _logits(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._network.score(self._network.encode(*inputs[:-1]), inputs[-1])

    def _captured(self, example: list[torch.Tensor]) -> Callable[..., torch.Tensor]:
        fixed, graph, stream = (
            [tensor.cuda() for tensor in example],
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries allocate on their first calls, which a capture forbids
            for _ in range(3):
                self._logits(*fixed)
        # Not "global": a model that is being freed on the engines' thread must not spoil the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = self._logits(*fixed)

        def replay(inputs: list[torch.Tensor]) -> torch.Tensor:
            for buffer, tensor in zip(fixed, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            graph.replay()
            return logits

        return replay
