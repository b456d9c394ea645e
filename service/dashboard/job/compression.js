// The compression report: what was saved, and what it cost.
import { bytes, count, number, percent } from "../lib/format.js";
import { scoreFormat } from "../lib/scores.js";
import { html } from "../lib/ui.js";
import { Card, Empty, Figures, Loaded, Notice, Table } from "../parts/basics.js";
import { useArtifact } from "./artifacts.js";

const SCORED_ON = {
  evaluation_data: "the evaluation data",
  teacher_samples: "held-out samples of the teacher",
  training_sample: "a sample of the training data",
};
const COLUMNS = [
  ["Parameters", "parameters", count],
  ["On disk", "bytes", bytes],
  ["Loss", "eval_loss", number],
  ["Perplexity", "eval_perplexity", number],
  ["Strided perplexity", "eval_strided_perplexity", number],
];

const SPEEDS = [
  ["Reading, tokens a second", "prompt_tokens_per_second"],
  ["Writing, tokens a second", "generated_tokens_per_second"],
];

function change(label, before, after, format) {
  const share = after / before - 1;
  const signed = (share < 0 ? "−" : "+") + percent(Math.abs(share));
  return [label, `${format(before)} → ${format(after)} (${signed})`];
}

function Speed({ threads, original, export: exported }) {
  const rounded = (value) => (value < 100 ? value.toFixed(1) : count(Math.round(value)));
  return html`
    <${Card} title="Speed of the original and the export">
      <${Figures} values=${SPEEDS.map(([label, name]) => change(label, original[name], exported[name], rounded))} />
      <small>One sequence in transformers, on ${threads} CPU ${threads === 1 ? "thread" : "threads"}. A GPU or another runtime will differ.</small>
    <//>
  `;
}

function show(report, job) {
  if (!report) return html`<${Empty} title="No compression report">It is written with the export.<//>`;
  const { original, compressed, trained } = report;
  const stages = [["Original", original], ["Compressed", compressed]];
  if (report.exported_step) stages.push([`Trained, step ${count(report.exported_step)}`, trained]);
  const columns = COLUMNS.filter(([, name]) => name in original);
  const graders = Object.keys({ ...original.scores, ...compressed.scores, ...trained.scores });
  const rows = stages.map(([title, stage]) => [
    title,
    ...columns.map(([, name, format]) => format(stage[name])),
    ...graders.map((name) => scoreFormat(job.spec, name)(stage.scores?.[name])),
  ]);
  return html`
    <${Card} title="Before and after">
      <${Figures} values=${[COLUMNS[1], COLUMNS[3]].map(([label, name, format]) => change(label, original[name], trained[name], format))} />
      <${Table} label="Stages" columns=${["Model", ...columns.map(([label]) => label), ...graders.map((name) => `Score: ${name}`)]} rows=${rows} />
      <small>Scored on ${SCORED_ON[report.scored_on]}, in ${report.precision}.</small>
    <//>
    ${report.speed && html`<${Speed} ...${report.speed} />`}
    ${report.notes.map((note) => html`<${Notice}>${note}<//>`)}
  `;
}

export const Compression = ({ job }) =>
  html`<${Loaded} polled=${useArtifact(job, "compression_report.json")}>${({ content }) => show(content, job)}<//>`;
