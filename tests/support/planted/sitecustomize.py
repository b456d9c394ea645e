"""Plants faults in real ranks. Python imports it at start-up when this folder is on PYTHONPATH.

A fault is a file `<job name>.<fault>` in the folder `PLANTED_FAULTS`, which the ranks look for after each step.
"""

import json
import os
import sys
import time
from pathlib import Path


def _plant(request):
    from tuneyard.trainer.reporting import Reporter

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
        if flag("brake").exists():
            time.sleep(0.5)
        if take("hang"):
            while True:  # Busy, like a rank that waits in NCCL.
                pass
        if take("crawl"):
            _slow_the_next_step(float(flag("crawl-seconds").read_text()))
        if flag("greedy").exists() and changes["step"] >= 3 and spec["resources"]["gradient_checkpointing"] is not True:
            sys.modules["torch"].empty(1 << 60, dtype=sys.modules["torch"].uint8)

    Reporter.advance = advance_with_faults


def _slow_the_next_step(seconds):
    """Its first pass is made again and again, as in a step of very many passes."""
    from tuneyard.trainer.engine import Engine

    forward = Engine.forward

    def forward_slowly(self, batch):
        Engine.forward = forward
        for _ in range(int(seconds)):
            forward(self, batch)
            time.sleep(1)
        return forward(self, batch)

    Engine.forward = forward_slowly


if "tuneyard.trainer" in sys.orig_argv:
    _request = json.loads(Path(sys.orig_argv[-1], "request.json").read_text())
    if _request["stage"] == "train" and os.environ.get("PLANTED_BROKEN_MACHINE"):
        os.abort()
    _plant(_request)
