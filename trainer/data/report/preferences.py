"""What the report says of preference data."""

from collections import Counter

from tuneyard.core.spec import KtoLoss, Spec

from ..examples import Examples
from .counts import DataReport, SplitReport

_ANSWERS = {"pairs": ("chosen", "rejected"), "labels": ("desirable", "undesirable")}
# KTO's authors advise 1 to 4/3. Chance alone takes an even split a little outside that.
_LEAST_BALANCE, _MOST_BALANCE = 0.8, 5 / 3


def answer_name(feedback: str | None, examples: Examples, index: int) -> str | None:
    return _ANSWERS[feedback][int(examples.is_rejected[index])] if feedback else None


def count_preferences(feedback: str, examples: Examples, report: SplitReport) -> dict[str, int]:
    dropped: Counter[str] = Counter()
    for group in report.dropped_rows:
        dropped[group.reason] += len(group.lines)
    if feedback == "labels":
        undesirable = int(examples.is_rejected.sum())
        return {"desirable": len(examples) - undesirable, "undesirable": undesirable, "too_long": dropped["too_long"]}
    chosen, rejected = examples.target_counts.reshape(-1, 2).T
    reasons = {reason: dropped[reason] for reason in ("identical", "too_long", "different_prompts")}
    return {"pairs": len(chosen), **reasons, "chosen_longer": int((chosen > rejected).sum())}


def label_warnings(report: DataReport, spec: Spec) -> list[str]:
    if not isinstance(spec.loss, KtoLoss) or not report.preferences or not report.examples:
        return []
    warnings, good, bad = [], report.preferences["desirable"], report.preferences["undesirable"]
    if not (good and bad):
        warnings.append(f"All training rows are {'desirable' if good else 'undesirable'}. KTO learns best from both.")
    else:
        balance = spec.loss.desirable_weight * good / (spec.loss.undesirable_weight * bad)
        if not _LEAST_BALANCE <= balance <= _MOST_BALANCE:
            key = "desirable_weight" if balance < 1 else "undesirable_weight"
            advised = getattr(spec.loss, key) * max(balance, 1 / balance)
            warnings.append(
                f"The {good:,} desirable rows weigh {balance:.2g} times as much as the {bad:,} undesirable ones, and "
                f"KTO works best from 1 to 1.33. Set loss.{key} to {advised:.3g}."
            )
    if report.eval is not None and report.eval.preferences and not report.eval.preferences["desirable"]:
        warnings.append("No held-out row is desirable, so eval_loss is that of undesirable answers. Hold out more.")
    return warnings
