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
  const change = ([label, name, format]) => {
    const share = trained[name] / original[name] - 1;
    const signed = (share < 0 ? "−" : "+") + percent(Math.abs(share));
    return [label, `${format(original[name])} → ${format(trained[name])} (${signed})`];
  };
  return html`
    <${Card} title="Before and after">
      <${Figures} values=${[COLUMNS[1], COLUMNS[3]].map(change)} />
      <${Table} label="Stages" columns=${["Model", ...columns.map(([label]) => label), ...graders.map((name) => `Score: ${name}`)]} rows=${rows} />
      <small>Scored on ${SCORED_ON[report.scored_on]}, in ${report.precision}.</small>
    <//>
    ${report.notes.map((note) => html`<${Notice}>${note}<//>`)}
  `;
}

export const Compression = ({ job }) =>
  html`<${Loaded} polled=${useArtifact(job, "compression_report.json")}>${({ content }) => show(content, job)}<//>`;
