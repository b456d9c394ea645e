// The charts of one job, or of several laid over each other, with one range of steps for all.
import { loadCurves, stepsPerPoint } from "../lib/curves.js";
import { bytes, count } from "../lib/format.js";
import { feedbackOf, hasRewards, isPostTraining, sidesOf } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { isShare, rewardName } from "../lib/scores.js";
import { html, useState } from "../lib/ui.js";
import { Check, Empty, Loaded } from "./basics.js";
import { Chart } from "./chart.js";

// A chart is left out if no job has its metrics. `train` and `eval` name those of each kind of row.
const CHARTS = [
  { title: "Reward", train: "reward", eval: "eval_reward", leads: true },
  { title: "Preference accuracy", train: "preference_accuracy", eval: "eval_preference_accuracy", isShare: true, leads: true },
  { title: "Tokens in an answer", train: "answer_length", startsAtZero: true },
  { title: "Answers that were cut off", train: "cut_off_share", isShare: true, startsAtZero: true },
  { title: "Groups with no signal", train: "no_signal_share", isShare: true, startsAtZero: true },
  { title: "Answers that a grader failed on", train: "failed_share", isShare: true, startsAtZero: true },
  { title: "Groups that were resampled", train: "resampled_groups", startsAtZero: true },
  { title: "Tokens that were clipped", train: "clipped_share", isShare: true, startsAtZero: true },
  { title: "Margin", train: "margin", eval: "eval_margin" },
  { title: "Loss", train: "loss", eval: "eval_objective", leads: true },
  { title: "Reward of the chosen answers", train: "chosen_reward", eval: "eval_chosen_reward" },
  { title: "Reward of the rejected answers", train: "rejected_reward", eval: "eval_rejected_reward" },
  { title: "KL divergence from the starting model", train: "kl", eval: "eval_kl" },
  { title: "Cross-entropy", train: "cross_entropy", eval: "eval_loss" },
  { title: "Cross-entropy at GEM's temperature", eval: "eval_tempered_loss" },
  { title: "Token accuracy", train: "accuracy", eval: "eval_accuracy", isShare: true },
  { title: "Learning rate", train: "learning_rate" },
  { title: "Gradient norm", train: "grad_norm" },
  { title: "Perplexity", eval: "eval_perplexity" },
  { title: "Strided perplexity", eval: "eval_strided_perplexity" },
  { title: "Entropy", train: "entropy", eval: "eval_entropy" },
  { title: "Router loss", train: "router_loss" },
  { title: "Tokens a second", train: "tokens_per_second", startsAtZero: true },
  { title: "Hardware use (MFU)", train: "mfu", isShare: true, startsAtZero: true },
  { title: "Peak memory", train: "peak_memory_bytes", format: bytes, startsAtZero: true },
  { title: "Tokens in a step", all: "tokens", computed: "computed_tokens", targets: "supervised_tokens" },
];
const KINDS = { train: "Training", eval: "Held out", all: "All", computed: "Computed", targets: "Targets" };

export const seriesColour = (index) => `series-${index + 1}`;

const SCORE = "eval_score_";
const REWARD = "reward_";

/** Without what says nothing of such a job, and with GRPO's held-out reward under one name. */
function telling({ spec }, curves, isAlone) {
  if (!isPostTraining(spec)) return curves;
  const { accuracy, eval_accuracy, eval_perplexity, ...kept } = curves;
  if (!hasRewards(spec)) return kept;
  const name = rewardName(spec);
  kept.eval_reward = kept[SCORE + name];
  // A lone grader's chart would repeat the reward's, but other jobs may have that grader too.
  if (name === "reward" || (isAlone && !spec.loss.overlong_tokens)) for (const prefix of [SCORE, REWARD]) delete kept[prefix + name];
  if (!kept.failed_share?.max.some(Boolean)) delete kept.failed_share;
  return kept;
}

/** Jobs can give one name to graders of different ranges. */
function scoreCharts(jobs, results) {
  const namesIn = ({ curves }) =>
    [SCORE, REWARD].flatMap((prefix) => Object.keys(curves).filter((key) => key.startsWith(prefix)).map((key) => key.slice(prefix.length)));
  const chartOf = (name) => {
    const scored = jobs.filter((job, index) => namesIn(results[index]).includes(name));
    return { title: `Score: ${name}`, train: REWARD + name, eval: SCORE + name, isShare: scored.every((job) => isShare(job.spec, name)) };
  };
  return [...new Set(results.flatMap(namesIn))].sort().map(chartOf);
}

/** In the words of the jobs' loss. */
function titled(chart, jobs) {
  if (!jobs.every(({ spec }) => feedbackOf(spec) && feedbackOf(spec) === feedbackOf(jobs[0].spec))) return chart;
  const [better, worse] = sidesOf(jobs[0].spec);
  const title = chart.eval === "eval_loss" ? `${chart.title} of the chosen answers` : chart.title;
  return { ...chart, title: title.replace("chosen", better).replace("rejected", worse) };
}

/** The first chart that can lead is the large one, and the graders' come after it. */
function chartsFor(jobs, results) {
  const lead = CHARTS.find((chart) => chart.leads && results.some(({ curves }) => curves[chart.train] || curves[chart.eval]));
  const others = CHARTS.filter((chart) => chart !== lead).map((chart) => titled(chart, jobs));
  return [...(lead ? [{ ...lead, isLarge: true }] : []), ...scoreCharts(jobs, results), ...others];
}

const metricsOf = (chart) => Object.keys(KINDS).filter((kind) => chart[kind]).map((kind) => [kind, chart[kind]]);

/** With plain cross-entropy the held-out loss comes under two names, and one chart of it is enough. */
function repeatsLoss({ curves: { cross_entropy: training, eval_loss: one, eval_objective: other } }) {
  return !training && (one?.mean ?? []).every((value, index) => Math.abs(value / other?.mean[index] - 1) < 1e-4);
}

function axisFor(charts) {
  const curves = charts.flatMap((chart) => chart.lines.map((line) => line.curve));
  const first = Math.min(...curves.map((curve) => curve.step[0]));
  return [first, Math.max(first + 1, ...curves.map((curve) => curve.step.at(-1)))];
}

function chartsOfOne(charts, curves) {
  const line = ([kind, name], index) => ({
    label: KINDS[kind],
    colour: seriesColour(kind === "eval" ? 1 : index),
    curve: curves[name],
  });
  return charts.map((chart) => ({ ...chart, lines: metricsOf(chart).map(line) }));
}

/** Here a colour stands for a job, so each metric has a chart of its own. */
function chartsOfSeveral(charts, results, labels) {
  const chartOf = (chart, [kind, name]) => ({
    ...chart,
    title: kind === "train" ? chart.title : `${chart.title}, ${KINDS[kind].toLowerCase()}`,
    // A step's reward or accuracy is that of a few rows, so jobs are told apart by the held-out one.
    isLarge: chart.isLarge && kind === (chart.train === "loss" ? "train" : "eval"),
    lines: labels.map((label, index) => ({ label, colour: seriesColour(index), curve: results[index].curves[name] })),
  });
  const all = charts.flatMap((chart) => metricsOf(chart).map((metric) => chartOf(chart, metric)));
  return all.sort((one, other) => Boolean(other.isLarge) - Boolean(one.isLarge));
}

function StepRange({ range, onChange }) {
  const input = (index, label, placeholder) => {
    const change = ({ target: { value } }) =>
      onChange(Object.assign([...range], { [index]: value ? Math.max(0, Math.round(value)) : undefined }));
    // Set by hand, so that new points do not wipe what is being typed.
    const sync = (element) => element && element !== document.activeElement && (element.value = range[index] ?? "");
    return html`<input type="number" min="0" aria-label=${label} placeholder=${placeholder} ref=${sync} onChange=${change} />`;
  };
  return html`
    <div class="range">
      Steps ${input(0, "First step", "first")} to ${input(1, "Last step", "last")}
      ${range.some((step) => step != null) && html`<button onClick=${() => onChange([])}>Show all</button>`}
    </div>
  `;
}

/** With `labels`, one for each job, the jobs are compared. */
export function Curves({ jobs, labels }) {
  const [range, setRange] = useState([]);
  const [isLogarithmic, setLogarithmic] = useState(false);
  const furthest = Math.max(...jobs.map((job) => job.progress.step));
  const width = stepsPerPoint(Math.min(range[1] ?? furthest, furthest) - (range[0] ?? 0));

  async function load(earlier = []) {
    const loadOne = async (job, index) => {
      const state = job.status === "running" ? null : `${job.status} ${job.attempt} ${width}`;
      if (state && earlier[index]?.state === state) return earlier[index];
      return { ...(await loadCurves(job, width, range, earlier[index])), state };
    };
    return Promise.all(jobs.map(loadOne));
  }
  const polled = usePolling(load, [range[0], range[1]], 1);

  function show(loaded) {
    const results = loaded.map((result, index) => ({ ...result, curves: telling(jobs[index], result.curves, !labels) }));
    const known = chartsFor(jobs, results);
    const charts = (labels ? chartsOfSeveral(known, results, labels) : chartsOfOne(known, results[0].curves))
      .map((chart) => ({ ...chart, lines: chart.lines.filter((line) => line.curve?.step.length) }))
      .filter((chart) => chart.lines.length && !(chart.eval === "eval_loss" && results.every(repeatsLoss)));
    const shared = { steps: axisFor(charts), isLogarithmic, onZoom: setRange };
    const isZoomed = range.some((step) => step != null);
    if (!charts.length && !isZoomed) return html`<${Empty} title="No curves">They begin with the first step.<//>`;
    const shownWidth = results[0].width;
    return html`
      <div class="toolbar">
        <${StepRange} range=${range} onChange=${setRange} />
        <${Check} checked=${isLogarithmic} onChange=${setLogarithmic}>Logarithmic<//>
        <span class="muted hint">
          ${shownWidth > 1 && `A point is the mean of ${count(shownWidth)} steps, shaded to their extremes. `}
          Drag across a chart to zoom.
        </span>
      </div>
      ${!charts.length && html`<${Empty} title="No steps in this range" />`}
      <div class="charts">
        ${charts.map((chart) => html`<${Chart} key=${chart.title} ...${chart} ...${shared} />`)}
      </div>
    `;
  }
  return html`<${Loaded} polled=${polled}>${show}<//>`;
}
