"""CPU tensors that behave as a GPU's do where that can hide a fault.

Fresh memory is full of NaN. A capture runs nothing: it records each op with its very tensors and
arguments, so a replay knows only what is on the device.
"""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from firstlight.backends.cuda import device
from firstlight.backends.cuda.triton_ops import TritonOps

_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero"}
_HOST_READS |= {"__bool__", "__int__", "__float__", "__index__"}


class _NoHostReads(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if (name := getattr(function, "__name__", "")) in _HOST_READS:
            raise RuntimeError(f"{name} would wait for the device during a capture")
        return function(*arguments, **options or {})


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls, self._addresses = [], []

    def record(self, function, *arguments, **options):
        self._calls.append(functools.partial(function, *arguments, **options))
        tensors = (own for own in tree_leaves((arguments, options)) if torch.is_tensor(own))
        self._addresses += [(own, own.data_ptr()) for own in tensors]

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        options = options or {}
        if op.is_view:
            return op(*arguments, **options)
        if op._schema.is_mutable:
            self.record(op, *arguments, **options)
            return options.get("out", arguments[0])
        result = op(*arguments, **options)

        def refill(*arguments, **options):
            fresh = tree_leaves(op(*arguments, **options))
            for held, own in zip(tree_leaves(result), fresh, strict=True):
                held.copy_(own)

        self.record(refill, *arguments, **options)
        return result

    def replay(self):
        if any(own.data_ptr() != address for own, address in self._addresses):
            raise RuntimeError("a graph was replayed after its memory had moved")
        for call in self._calls:
            call()


class SimulatedDevice(device.CudaDevice):
    capturing = None

    def __init__(self, name):
        super().__init__(name)
        self.captures = self.replays = 0

    def allocate(self, purpose, size):
        return super().allocate(purpose, size).fill_(0xFF)

    def upload(self, array, into=None):
        if self.capturing:
            raise RuntimeError("a graph would upload the same host memory at each replay")
        return super().upload(array, into)

    def capture(self, work):
        self.captures += 1
        graph = SimulatedDevice.capturing = _Graph()
        try:
            with _NoHostReads(), graph:
                work()
        finally:
            SimulatedDevice.capturing = None

        def replay():
            self.replays += 1
            graph.replay()

        return replay


def install(monkeypatch):
    """For the engines that this process starts."""
    launch = TritonOps.launch

    def launch_or_record(*arguments, **constants):
        graph = SimulatedDevice.capturing
        (functools.partial(graph.record, launch) if graph else launch)(*arguments, **constants)

    monkeypatch.setattr(TritonOps, "launch", launch_or_record)
    monkeypatch.setattr(device, "CudaDevice", SimulatedDevice)
