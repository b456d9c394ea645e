// The data report: what the model learns from, and what became of each row.
import { count, counted, percent } from "../lib/format.js";
import { trains } from "../lib/jobs.js";
import { saveCsv } from "../lib/spreadsheet.js";
import { html } from "../lib/ui.js";
import { Card, Empty, Figures, Loaded, Notice, Table } from "../parts/basics.js";
import { useArtifact } from "./artifacts.js";

const MOST_GROUPS = 50;
const MOST_LINES = 12;
const FATES = {
  dropped_rows: "Dropped",
  truncated_rows: "Truncated",
  noted_rows: "Noted",
  overlap_rows: "Also held out",
  duplicate_rows: "Repeated",
  held_out_rows: "Held out",
};

function place({ source, unit, lines }) {
  const more = lines.length > MOST_LINES ? ` and ${count(lines.length - MOST_LINES)} more` : "";
  return `${source}, ${unit}${lines.length > 1 ? "s" : ""} ${lines.slice(0, MOST_LINES).join(", ")}${more}`;
}

function saveRows(filename, groups) {
  const rowsOf = ([fate, { source, unit, lines, reason, message }]) => lines.map((line) => [fate, source, unit, line, reason, message]);
  saveCsv(filename, [["fate", "source", "unit", "number", "reason", "message"], ...groups.flatMap(rowsOf)]);
}

function Split({ title, split, job }) {
  const optional = { Truncated: "truncated", Dropped: "dropped", "Held out": "held_out", Repeated: "duplicates", "Past max_examples": "past_max_examples", "Left out by weight": "left_out_by_weight" };
  const figures = [
    ["Rows", count(split.rows)],
    ["Examples", count(split.examples)],
    ["Tokens", count(split.tokens)],
    ["Targets", count(split.supervised_tokens) + (split.tokens ? ` (${percent(split.supervised_tokens / split.tokens)})` : "")],
    ...Object.entries(optional).map(([label, name]) => split[name] && [label, count(split[name])]),
  ];
  const groups = Object.entries(FATES).flatMap(([name, fate]) => (split[name] ?? []).map((group) => [fate, group]));
  const rows = groups.slice(0, MOST_GROUPS).map(([fate, group]) => [fate, place(group), group.message]);
  const filename = `${job.id}-${title.toLowerCase().replace(" ", "-")}-rows.csv`;
  const unread = (file) => file.ignored_columns?.length > 0 && `not read: ${file.ignored_columns.join(", ")}`;
  const described = (file) => [file.format, file.encoding, counted(file.rows, "row"), unread(file)].filter(Boolean).join(", ");
  const isMixed = split.examples > 0 && (split.mix?.length > 1 || split.mix?.some(({ weight }) => weight !== 1));
  const shares = (source) => ["examples", "tokens", "supervised_tokens"].map((name) => `${count(source[name])} (${percent(source[name] / split[name])})`);
  const mix = isMixed && split.mix.slice(0, MOST_GROUPS).map((source) => [source.source, String(source.weight), ...shares(source)]);
  return html`
    <${Card} title=${title}>
      <${Figures} values=${figures} />
      ${split.files.slice(0, MOST_GROUPS).map((file) => html`<small>${file.source}: ${described(file)}</small>`)}
      ${isMixed && html`<${Table} label="The mix" columns=${["Source", "Weight", "Examples", "Tokens", "Targets"]} rows=${mix} />`}
      ${rows.length > 0 && html`<${Table} label="Rows of note" columns=${["Rows", "Where", "Why"]} rows=${rows} />`}
      ${groups.length > MOST_GROUPS && html`<small>The download has ${counted(groups.length - MOST_GROUPS, "more group")}.</small>`}
      ${rows.length > 0 && html`<div><button onClick=${() => saveRows(filename, groups)}>Download the full list as CSV</button></div>`}
    <//>
  `;
}

const Preview = ({ preview: { source, unit, line, tokens, targets, pieces } }) => html`
  <div class="preview">
    <small>${source}, ${unit} ${line}: ${counted(tokens, "token")}, ${counted(targets, "target")}</small>
    <pre>${pieces.map(({ text, is_target }) => (is_target ? html`<mark>${text}</mark>` : text))}</pre>
  </div>
`;

function show(report, job) {
  if (!report) return html`<${Empty} title="No data report">It is written once the data has been read.<//>`;
  // The job's own warnings stand at the top of its page.
  const unsaid = report.warnings.filter((warning) => !job.warnings.some(({ message }) => message === warning));
  return html`
    ${unsaid.map((warning) => html`<${Notice} kind="warning">${warning}<//>`)}
    <${Split} job=${job} title=${trains(job) ? "Training data" : "Evaluation data"} split=${report} />
    ${report.previews?.length > 0 &&
    html`<${Card} title="As the model sees it">
      <p class="muted">${trains(job) ? "It learns to write" : "Its loss is taken on"} the highlighted text. The rest is only read.</p>
      <div class="answers">${report.previews.map((preview) => html`<${Preview} preview=${preview} />`)}</div>
    <//>`}
    ${report.eval && html`<${Split} job=${job} title="Evaluation data" split=${report.eval} />`}
    ${report.calibration && html`<${Split} job=${job} title="Calibration data" split=${report.calibration} />`}
  `;
}

export const Data = ({ job }) => html`<${Loaded} polled=${useArtifact(job, "data_report.json")}>${({ content }) => show(content, job)}<//>`;
