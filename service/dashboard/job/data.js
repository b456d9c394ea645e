// The data report: what the model learns from, and what became of each row.
import { count, counted, percent } from "../lib/format.js";
import { feedbackOf, hasRewards, trains } from "../lib/jobs.js";
import { saveCsv } from "../lib/spreadsheet.js";
import { html } from "../lib/ui.js";
import { Card, Empty, Figures, Loaded, Notice, Role, Table } from "../parts/basics.js";
import { useArtifact } from "./artifacts.js";

const MOST_GROUPS = 50;
const MOST_LINES = 12;
const MOSTLY = 0.6;
const UNUSABLE = { identical: "Dropped as identical", too_long: "Dropped as too long", different_prompts: "Dropped for different prompts" };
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

/** What the rows became. GRPO's prompts have no targets until it samples them. */
function contents({ examples, tokens, supervised_tokens: targets, preferences: judged }, spec) {
  if (hasRewards(spec)) return [["Prompts", count(examples)], ["Tokens", count(tokens - targets)]];
  const share = (part, whole) => count(part) + (whole ? ` (${percent(part / whole)})` : "");
  const kinds = !judged
    ? [["Examples", count(examples)]]
    : "pairs" in judged
      ? [["Pairs", count(judged.pairs)], ["Chosen is the longer", share(judged.chosen_longer, judged.pairs)]]
      : [["Desirable", share(judged.desirable, examples)], ["Undesirable", share(judged.undesirable, examples)]];
  return [...kinds, ["Tokens", count(tokens)], ["Targets", share(targets, tokens)]];
}

function Preferences({ judged, spec }) {
  const dropped = Object.entries(UNUSABLE).map(([name, label]) => name in judged && [label, count(judged[name])]);
  const favoursLength = spec.loss.type === "dpo" && judged.chosen_longer > MOSTLY * judged.pairs;
  return html`
    <${Figures} values=${dropped} />
    ${favoursLength && html`<small>Most chosen answers are the longer ones, so DPO may learn to write at length. SimPO is less prone to that.</small>`}
  `;
}

function Split({ title, split, job, isMain }) {
  const optional = { Truncated: "truncated", Dropped: "dropped", "Held out": "held_out", Repeated: "duplicates", "Past max_examples": "past_max_examples", "Left out by weight": "left_out_by_weight" };
  const figures = [
    ["Rows", count(split.rows)],
    ...contents(split, job.spec),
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
      ${split.preferences && (isMain || split.dropped > 0) && html`<${Preferences} judged=${split.preferences} spec=${job.spec} />`}
      ${split.files.slice(0, MOST_GROUPS).map((file) => html`<small>${file.source}: ${described(file)}</small>`)}
      ${isMixed && html`<${Table} label="The mix" columns=${["Source", "Weight", "Examples", "Tokens", "Targets"]} rows=${mix} />`}
      ${rows.length > 0 && html`<${Table} label="Rows of note" columns=${["Rows", "Where", "Why"]} rows=${rows} />`}
      ${groups.length > MOST_GROUPS && html`<small>The download has ${counted(groups.length - MOST_GROUPS, "more group")}.</small>`}
      ${rows.length > 0 && html`<div><button onClick=${() => saveRows(filename, groups)}>Download the full list as CSV</button></div>`}
    <//>
  `;
}

const Preview = ({ preview: { source, unit, line, tokens, targets, pieces, answer } }) => html`
  <div class="preview">
    <small>
      ${answer && html`<${Role} role=${answer} />${" "}`}
      ${source}, ${unit} ${line}: ${counted(tokens, "token")}${targets != null && `, ${counted(targets, "target")}`}
    </small>
    <pre>${pieces.map(({ text, is_target }) => (is_target ? html`<mark>${text}</mark>` : text))}</pre>
  </div>
`;

/** A prompt's only target stands in for the answer to come. */
const asPrompt = (preview) => ({
  ...preview,
  tokens: preview.tokens - preview.targets,
  targets: null,
  pieces: preview.pieces.filter((piece) => !piece.is_target),
});

function meaningOfPreviews(job) {
  if (hasRewards(job.spec)) return "It samples its own answers to these prompts.";
  if (feedbackOf(job.spec)) return "Only the highlighted answers are scored. The rest is only read.";
  return `${trains(job) ? "It learns to write" : "Its loss is taken on"} the highlighted text. The rest is only read.`;
}

/** A pair has a row to itself. */
function Previews({ previews, job }) {
  const shown = hasRewards(job.spec) ? previews.map(asPrompt) : previews;
  const rows = Map.groupBy(shown, (_, index) => (feedbackOf(job.spec) === "pairs" ? Math.floor(index / 2) : 0));
  return html`
    <${Card} title="As the model sees it">
      <p class="muted">${meaningOfPreviews(job)}</p>
      ${[...rows.values()].map((row) => html`<div class="answers">${row.map((preview) => html`<${Preview} preview=${preview} />`)}</div>`)}
    <//>
  `;
}

function show(report, job) {
  if (!report) return html`<${Empty} title="No data report">It is written once the data has been read.<//>`;
  // The job's own warnings stand at the top of its page.
  const unsaid = report.warnings.filter((warning) => !job.warnings.some(({ message }) => message === warning));
  return html`
    ${unsaid.map((warning) => html`<${Notice} kind="warning">${warning}<//>`)}
    <${Split} job=${job} title=${trains(job) ? "Training data" : "Evaluation data"} split=${report} isMain />
    ${report.previews?.length > 0 && html`<${Previews} previews=${report.previews} job=${job} />`}
    ${report.eval && html`<${Split} job=${job} title="Evaluation data" split=${report.eval} />`}
    ${report.calibration && html`<${Split} job=${job} title="Calibration data" split=${report.calibration} />`}
  `;
}

export const Data = ({ job }) => html`<${Loaded} polled=${useArtifact(job, "data_report.json")}>${({ content }) => show(content, job)}<//>`;
