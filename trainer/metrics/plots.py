"""The run's plots, drawn from `metrics.jsonl`."""

import io
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tuneyard.core import runs
from tuneyard.core.files import write_atomically

from .records import Row, read_rows

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLOTS = 120
# For each file: its title, and the legend of each metric that it shows.
_PLOTS = {
    "loss": ("Loss", {"loss": "training", "cross_entropy": "training cross-entropy", "eval_loss": "evaluation"}),
    "learning_rate": ("Learning rate", {"learning_rate": "training"}),
    "grad_norm": ("Gradient norm, before clipping", {"grad_norm": "training"}),
    "accuracy": ("Token accuracy", {"accuracy": "training", "eval_accuracy": "evaluation"}),
    "speed": ("Tokens per second", {"tokens_per_second": "training"}),
}
# Beside or in place of those. `eval_loss` is a cross-entropy, which says little of a preference loss.
_PREFERENCE_PLOTS = {
    "loss": ("Loss", {"loss": "training", "eval_objective": "evaluation"}),
    "margin": ("Reward margin", {"margin": "training", "eval_margin": "evaluation"}),
    "preference_accuracy": (
        "Preference accuracy",
        {"preference_accuracy": "training", "eval_preference_accuracy": "evaluation"},
    ),
}
_REWARD_PLOTS = {
    "loss": ("Loss, which says little with GRPO: see the reward", {"loss": "training"}),
    "answer_length": ("Tokens in an answer", {"answer_length": "training"}),
    "entropy": ("Entropy of the sampled tokens", {"entropy": "training"}),
    "no_signal": (
        "Groups with no signal, and answers cut off",
        {"no_signal_share": "groups with no signal", "cut_off_share": "answers cut off"},
    ),
}
_REWARD_PREFIX = "reward_"
# They are drawn in percent, from 0 to 100.
_SHARES = {"preference_accuracy", "no_signal_share"}
_COLOURS = {"training": "#2a6fb0", "training cross-entropy": "#3f9b6d", "evaluation": "#d9701a"}


class Plotter(AbstractContextManager["Plotter"]):
    """Redraws in the background while entered, and once more on leaving, however the run ends."""

    def __init__(self, output: Path, *, draws: bool) -> None:
        self._output = output
        self._draws = draws
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[None] | None = None
        self._drawn_at = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._latest = None
        self.redraw(now=True)
        self._thread.shutdown()

    def redraw(self, *, now: bool) -> None:
        is_due = now or time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_PLOTS
        if self._draws and is_due and (self._latest is None or self._latest.done()):
            self._drawn_at = time.monotonic()
            self._latest = self._thread.submit(self._draw)

    def _draw(self) -> None:
        try:
            draw_plots(self._output)
        except Exception:
            log.warning("The plots could not be drawn. Training goes on.", exc_info=True)


def draw_plots(output: Path) -> None:
    rows = list(read_rows(output / runs.METRICS))
    if len(rows) < 2:
        return
    (output / runs.PLOTS).mkdir(exist_ok=True)
    for name, (title, legends) in plots_of(rows).items():
        image = io.BytesIO()
        build_figure(title, legends, rows).savefig(image, format="png", dpi=110)
        write_atomically(output / runs.PLOTS / f"{name}.png", image.getvalue())


def plots_of(rows: list[Row]) -> dict[str, tuple[str, dict[str, str]]]:
    """Those that suit the run's loss."""
    metrics = dict.fromkeys(name for row in rows for name in row)
    score = next((name for name in metrics if name.startswith(runs.SCORE_PREFIX)), None)
    held_out = {score: "evaluation"} if score else {}
    # Token accuracy means nothing where the answers are not there to be copied.
    general = {name: plot for name, plot in _PLOTS.items() if name != "accuracy"}
    if "no_signal_share" in metrics:
        graders = {name: name.removeprefix(_REWARD_PREFIX) for name in metrics if name.startswith(_REWARD_PREFIX)}
        by_grader = {"reward_by_grader": ("Each grader's score in training", graders)} if len(graders) > 1 else {}
        return general | _REWARD_PLOTS | {"reward": ("Reward", {"reward": "training"} | held_out)} | by_grader
    scored = {"score": (f"Held-out {score.removeprefix(runs.SCORE_PREFIX)}", held_out)} if score else {}
    if metrics.keys() & _PREFERENCE_PLOTS["preference_accuracy"][1]:
        return general | _PREFERENCE_PLOTS | scored
    return _PLOTS | scored


def build_figure(title: str, legends: dict[str, str], rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 4))
    figure.subplots_adjust(left=0.11, right=0.97, top=0.91, bottom=0.13)
    axes = figure.subplots()
    for metric, legend in legends.items():
        if points := [(row["step"], row[metric]) for row in rows if metric in row]:
            marker = "o" if len(points) <= 50 else None
            colour = _COLOURS.get(legend)
            axes.plot(*zip(*points, strict=True), label=legend, color=colour, marker=marker, ms=3, lw=1.3)
    axes.set(title=title, xlabel="Step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.ticklabel_format(axis="y", scilimits=(-3, 6), useOffset=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if _SHARES & legends.keys():
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif len(legends) == 1:
        axes.set_ylim(min(0, axes.dataLim.y0 * 1.05), axes.get_ylim()[1] * 1.05)
    if len(legends) > 1 and axes.lines:
        # Named outright, or a grader whose name begins with an underscore would be left out.
        axes.legend(axes.lines, [str(line.get_label()) for line in axes.lines], frameon=False)
    return figure
