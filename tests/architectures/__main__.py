"""Tries every causal and vision-language architecture of the installed transformers on a tiny configuration.

    python -m tests.architectures RESULTS.jsonl [--method lora] [MODEL_TYPE ...]

Each result is appended to the file, and a later call tries only what is missing there or is named. It exits with 1
unless every architecture trains as the plain loop does or is refused by `check`.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from importlib import import_module
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error", PYTHONWARNINGS="ignore")

from tuneyard.trainer.process.rank import configure_libraries
from tuneyard.trainer.runtime.libraries import import_everything, importing

FORKS = multiprocessing.get_context("fork")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--method", choices=["full", "lora"], default="full")
    options = parser.parse_intermixed_args()
    configure_libraries("cpu")
    import_everything("cpu")
    with importing():
        import_module("tests.architectures.trial")
        import_module("tests.support.training").FORKS = FORKS  # This process has the libraries already.
        auto = import_module("transformers.models.auto.modeling_auto")
    every = sorted(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)

    options.results.touch()
    for name in options.names or [each for each in every if each not in _read(options.results, options.method)]:
        child = FORKS.Process(target=_try, args=(name, options.method, options.results))
        child.start()
        child.join()
        if child.exitcode:
            _record(options.results, name, options.method, {"outcome": "crashes", "detail": f"exit {child.exitcode}"})

    results = _read(options.results, options.method)
    counts = Counter((row["outcome"], row.get("path", "")) for row in results.values())
    for (outcome, path), count in sorted(counts.items()):
        print(f"{count:4} {outcome} {path}")
    return int(any(outcome not in ("trains", "refused") for outcome, _ in counts))


def _read(results, method):
    rows = map(json.loads, results.read_text().splitlines())
    return {row["name"]: row for row in rows if row["method"] == method}


def _try(name, method, results):
    from tests.architectures.trial import try_architecture

    began = time.monotonic()
    try:
        result = try_architecture(name, method)
    except Exception:
        result = {"outcome": "crashes", "detail": traceback.format_exc()[-1500:]}
    _record(results, name, method, result | {"seconds": round(time.monotonic() - began, 1)})


def _record(results, name, method, result):
    with results.open("a") as file:
        print(json.dumps({"name": name, "method": method} | result), file=file)
    print(name, result["outcome"], flush=True)


if __name__ == "__main__":
    sys.exit(main())
