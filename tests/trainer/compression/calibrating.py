"""Calibrating in the test's own process."""

import copy

import torch

from tests.support.rows import token_rows
from tuneyard.core.spec.parsing import parse_spec
from tuneyard.trainer.compression import compression_method
from tuneyard.trainer.compression.calibration import Calibrator, calibration_store
from tuneyard.trainer.runtime.ranks import Ranks

EXAMPLES = [torch.tensor(row["input_ids"]) for row in token_rows(6)]
ONE_RANK = Ranks(0, 1, torch.device("cpu"))


def method_of(options):
    return compression_method(parse_spec({"model": "a", "data": {"train": "b"}, "compression": options}).compression)


def calibrate(model, options, output, *, examples=EXAMPLES, progress=lambda _: None, free_bytes=1 << 40):
    """`model` is used up. It returns the result store."""
    output.mkdir(exist_ok=True)
    store = calibration_store(output)
    method_of(options).calibrate(Calibrator(model.eval(), examples, ONE_RANK, store, progress, free_bytes))
    return store


def compressed(model, options, output, **settings):
    """A copy of the model, as training would start from it."""
    store, method, model = (
        calibrate(copy.deepcopy(model), options, output, **settings),
        method_of(options),
        copy.deepcopy(model),
    )
    if decisions := method.decisions(store):
        method.follow(decisions)
    method.transform(model, store)
    method.wrap(model)
    return model.eval()
