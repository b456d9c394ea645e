"""Changes to what DeepSpeed does."""

from typing import Any

import deepspeed

from benchmarks.ideas import effects, instead_of


def set_options(options: dict[str, Any]) -> None:
    @instead_of(deepspeed, "initialize")
    def _(initialize: Any, config: dict[str, Any], **named: Any) -> Any:
        before = config["zero_optimization"]
        effects["set_options"] += before | options != before
        return initialize(config=config | {"zero_optimization": before | options}, **named)
