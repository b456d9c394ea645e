"""CUDA graphs and the GPU's attention operator, played on a CPU.

As in a real graph, a replay runs no Python of the recorded function, and reads and writes the very same tensors.
"""

import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tuneyard.trainer.forward import kernels
from tuneyard.trainer.generation import replaying, stepping


class _Graph(TorchDispatchMode):
    def capture_begin(self, _pool, **_):
        self._calls = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "not permitted when stream is capturing"
        self._calls.append((operator, arguments, named or {}, results := operator(*arguments, **named or {})))
        return results

    def replay(self):
        for operator, arguments, named, results in self._calls:
            for old, new in zip(*map(tree_leaves, (results, operator(*arguments, **named))), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


class _WaitWatcher(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, arguments=(), named=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operator(*arguments, **named or {})

    def switch(self, mode):
        self.__enter__() if mode == "warn" else self.__exit__(None, None, None)


def _attend(query, key, value, query_starts, key_starts, _most, _most_keys, _dropout, is_causal, _debug, **named):
    output, counts = torch.empty_like(query), named.get("seqused_k", key_starts.diff())
    assert query_starts.dtype == key_starts.dtype == counts.dtype == torch.int32
    spans = torch.stack([query_starts[:-1], query_starts[1:], key_starts[:-1], counts], 1)
    for start, end, first, count in spans.tolist():
        parts = (query[start:end], key[first : first + count], value[first : first + count])
        seen = torch.ones(end - start, count, dtype=torch.bool)
        seen = seen.tril().triu(-named.get("window_size_left", count)) if is_causal else seen
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), seen, scale=named["scale"], enable_gqa=True
        ).transpose(0, 1)
    return output, *(torch.empty(0) for _ in range(4))


@contextmanager
def imagined_graphs():
    with ExitStack() as stack:
        stack.enter_context(torch.library._scoped_library("aten", "IMPL")).impl(
            "_flash_attention_forward", _attend, "CPU"
        )
        for context in (
            patch.object(torch.cuda, "CUDAGraph", _Graph),
            patch.object(torch.cuda, "stream", nullcontext),
            patch.object(torch.cuda, "set_sync_debug_mode", _WaitWatcher().switch),
            patch.object(replaying, "_stream", lambda: None),
            patch.object(stepping, "_can_replay", lambda _: True),
            patch.object(kernels, "suits_torch_kernel", lambda *_: True),
        ):
            stack.enter_context(context)
        yield
