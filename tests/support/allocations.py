"""Counting the memory of tensors exactly, which a process's resident size does not."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """The bytes of all tensors that operators have made and that are still alive."""

    def __init__(self):
        super().__init__()
        self.now, self.peak, self._known = 0, 0, set()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage):
        if id(storage) not in self._known:
            self._known.add(id(storage))
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)

    def _forget(self, key, size):
        self._known.discard(key)
        self.now -= size

    def take_peak(self):
        peak, self.peak = self.peak, self.now
        return peak
