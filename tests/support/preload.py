"""Imported once by the fork server, so that each rank starts in milliseconds. It must not start any threads."""

import gc
from importlib import import_module

from tuneyard.trainer.process import configure_libraries

configure_libraries("cpu")
for module in (
    "tuneyard.trainer.run",
    # What the libraries import only when first used.
    "datasets.table",
    "tuneyard.trainer.compression.packing",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "matplotlib.backends.backend_agg",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.llama.modeling_llama",
):
    import_module(module)
# Or each rank's first collection would copy every page that it shares with the server.
gc.freeze()
