"""What training lowers, and the head that computes it."""

from importlib import import_module

from tuneyard.core.spec import Loss

from .objective import Objective


def build_objective(options: Loss) -> Objective:
    """Each type that the spec allows has a module of its name here, with a `build`. The preference losses share one."""
    module = "preferences" if options.feedback else options.type
    objective: Objective = import_module(f"{__name__}.{module}").build(options)
    return objective
