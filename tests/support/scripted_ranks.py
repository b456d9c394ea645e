"""Ranks that follow a script, for tests of whoever launches them."""

import time

from tuneyard.core.launch.watchdog import Watchdog
from tuneyard.core.runs import Stopped, Summary

SUMMARY = Summary.model_validate(
    dict.fromkeys(Summary.model_fields.keys() - {"warnings", "scores"}, 1)
    | dict.fromkeys(("initial_eval", "final_eval", "exported_eval"))
)


class ScriptedRanks:
    """Its script is a generator that yields updates, or None to let time pass, and returns the outcome."""

    def __init__(self, script, request, gpu_ids):
        self.request, self.gpu_ids, self.is_stopped = request, gpu_ids, False
        self.running, self.advances, self.watchdog = True, 0, Watchdog(60)
        self._script, self._gives_up_at = script(self), time.monotonic() + 30

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def poll(self, _seconds):
        assert time.monotonic() < self._gives_up_at
        try:
            if update := next(self._script):
                return [update]
            time.sleep(0.02)
        except StopIteration as end:
            self.running, self._outcome = False, end.value
        return []

    def stop(self, _grace):
        self.is_stopped = True

    def outcome(self):
        return self._outcome


def ending(outcome):
    def script(_ranks):
        yield
        return outcome

    return script


def until_stopped(ranks):
    while not ranks.is_stopped:
        yield
    return Stopped()
