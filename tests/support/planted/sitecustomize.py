"""Plants faults in real ranks. Python imports it at start-up when this folder is on PYTHONPATH.

A fault is a file `<job name>.<fault>` in the folder `PLANTED_FAULTS`, which the ranks look for after each step.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path


def _plant(request):
    from tuneyard.trainer.runtime.reporting import Reporter

    spec, advance = request["spec"], Reporter.advance

    def flag(fault):
        return Path(os.environ["PLANTED_FAULTS"], f"{spec['name']}.{fault}")

    def take(fault):
        is_there = os.environ["RANK"] == "0" and flag(fault).exists()
        if is_there:
            flag(fault).unlink()
        return is_there

    def advance_with_faults(self, phase, **changes):
        advance(self, phase, **changes)
        if "loss" not in changes or phase != "training":
            return
        if take("look"):
            _write_findings(Path(request["output"]))
        if take("exit"):
            os._exit(7)
        if flag("brake").exists():
            time.sleep(0.5)
        if take("hang"):
            while True:  # Busy, like a rank that waits in NCCL.
                pass
        if take("crawl"):
            _slow_the_next_step(float(flag("crawl-seconds").read_text()))
        is_greedy = flag("greedy").exists() and spec["resources"]["gradient_checkpointing"] is not True
        is_too_long = flag("too-long").exists() and spec["resources"]["sequence_parallel"] != 2
        if (is_greedy or is_too_long) and changes["step"] >= 3:
            sys.modules["torch"].empty(1 << 60, dtype=sys.modules["torch"].uint8)

    Reporter.advance = advance_with_faults


def _write_findings(output):
    """What a rank has from its launcher, as its libraries see it."""
    import deepspeed
    import huggingface_hub
    import pyarrow
    import torch
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    logging.getLogger("transformers").error("A library says %s", os.environ["HF_TOKEN"])
    findings = {
        "threads": torch.get_num_threads(),
        "arrow_threads": min(pyarrow.cpu_count(), torch.get_num_threads()),
        "accelerator": deepspeed.get_accelerator().device_name(),
        "offline": huggingface_hub.constants.HF_HUB_OFFLINE,
        "compile_cache": cache_dir(),
        "ignored_signals": [each for each in signal.Signals if signal.getsignal(each) == signal.SIG_IGN],
        "environment": {name: value for name, value in os.environ.items() if not name.endswith("_FD")},
    }
    (output / "findings.json").write_text(json.dumps(findings))


def _slow_the_next_step(seconds):
    """Its first micro-batch runs again and again, as in a step of very many."""
    from tuneyard.trainer.training.engine import Engine

    forward = Engine.forward

    def forward_slowly(self, *arguments):
        Engine.forward = forward
        for _ in range(int(seconds)):
            forward(self, *arguments)
            time.sleep(1)
        return forward(self, *arguments)

    Engine.forward = forward_slowly


def _plant_in_each_rank():
    from tuneyard.trainer.process import rank

    run_rank = rank.run_rank

    def run_with_faults(request, *arguments):
        if request.stage == "train" and os.environ.get("PLANTED_BROKEN_MACHINE"):
            os.abort()
        _plant(request.model_dump(mode="json"))
        return run_rank(request, *arguments)

    rank.run_rank = run_with_faults


def _plant_in_imports(harm):
    """It stands in for them all."""
    from tuneyard.trainer.runtime import libraries

    def import_harmfully(_device):
        if harm == "thread":
            threading.Thread(target=threading.Event().wait, name="planted", daemon=True).start()
        sys.modules["torch"].cuda._initialized = harm == "cuda"

    libraries.import_everything = import_harmfully


if {"tuneyard.trainer", "tuneyard.trainer.process.fork_server"}.intersection(sys.orig_argv):
    _plant_in_each_rank()
    if "PLANTED_IMPORT" in os.environ:
        _plant_in_imports(os.environ["PLANTED_IMPORT"])

# A forked process has the hub's client already, which read its variables on import.
if "PLANTED_HUB" in os.environ and (_hub := sys.modules.get("huggingface_hub.constants")):
    _hub.ENDPOINT, _hub.HF_HUB_OFFLINE, _hub.HF_HUB_DISABLE_XET = os.environ["PLANTED_HUB"], False, True
