// An upload's columns, and the examples that the spec makes of its first rows.
import { post } from "../lib/api.js";
import { isObject, valueAt } from "../lib/documents.js";
import { words } from "../lib/format.js";
import { feedbackOf, hasRewards } from "../lib/jobs.js";
import { usePolling, useSettled } from "../lib/polling.js";
import { graderName, namedGraders } from "../lib/scores.js";
import { createContext, html, useContext } from "../lib/ui.js";
import { Notice, Role, Table } from "../parts/basics.js";
import { mainData } from "./schema.js";

const KEYS_OF_DATA = ["columns", "system", "text_mode", "split_text_by", "format", "encoding"];
const KEYS_OF_SOURCE = ["columns", "encoding", "sheet"];
// By the kind of preference data: the parts of a row, and how they are asked for.
const PARTS = {
  pairs: [["prompt", "chosen", "rejected"], "the prompt, the chosen answer and the rejected one"],
  labels: [["prompt", "response", "label"], "the prompt, the response and its label"],
};

const partsOf = ({ options }) => PARTS[options.feedback] ?? [["prompt", "response"], "the prompt and the response"];

/** The names of the file's columns. */
export const FileColumns = createContext([]);

/** The first upload among the job's main data, and the keys that say how it is read. */
function wanted(spec, problems) {
  const data = valueAt(spec, ["data"]);
  const path = mainData(spec);
  const sources = [valueAt(spec, path)].flat().map((each) => (isObject(each) ? each : { source: each }));
  const entry = sources.find(({ source }) => typeof source === "string" && /^file-[0-9a-f]{16}$/.test(source));
  if (!entry) return {};
  const given = (keys, values) => Object.fromEntries(keys.filter((key) => values[key] != null).map((key) => [key, values[key]]));
  // A grader that is still being typed must not take the preview away.
  const named = problems.some(({ field }) => /^(evaluation\.graders|loss\.rewards)/.test(field)) ? [] : namedGraders(spec);
  // A reward can be among the evaluation's graders too.
  const graders = [...new Map(named.map((each) => [graderName(each), each])).values()];
  const usual = spec.kind === "evaluate" && graders.length ? "optional" : "required";
  const responses = data.from_teacher ? "unused" : hasRewards(spec) ? "expected" : usual;
  const options = { ...given(KEYS_OF_DATA, data), ...given(KEYS_OF_SOURCE, entry), graders, responses, feedback: feedbackOf(spec) };
  return { id: entry.source, options, field: path.join("."), hasOwnColumns: entry.columns != null };
}

/** Undefined without an upload, and while the spec's own check has something to say of those keys. */
export function usePreview(spec, problems) {
  const now = wanted(spec, problems);
  const asked = JSON.stringify(now);
  async function load() {
    if (!now.id) return {};
    const refused = (error) => ([404, 422].includes(error.status) ? undefined : Promise.reject(error));
    const preview = await post(`files/${now.id}/preview`, JSON.stringify(now.options)).catch(refused);
    return { asked, preview: preview && { ...preview, ...now } };
  }
  const { value } = usePolling(load, [useSettled(asked)]);
  return value?.preview && value.preview.id === now.id ? { ...value.preview, isCurrent: value.asked === asked } : undefined;
}

/** In the form of the spec's own problems. They do not stop a start: the job has the last word. */
export function problemsIn(preview) {
  if (!preview?.isCurrent) return [];
  const { field, missing, columns, rows, error, hasOwnColumns } = preview;
  const lacking = ({ part, column }) => ({
    field: hasOwnColumns ? field : `data.columns.${part}`,
    message: `names "${column}", but the file's columns are ${columns.join(", ")}`,
  });
  if (missing.length) return missing.map(lacking);
  if (preview.needs_mapping) {
    return [{ field, message: `has the columns ${columns.join(", ")}; choose those of ${partsOf(preview)[1]}` }];
  }
  const [first] = rows;
  if (error) return [{ field, message: error }];
  return first && rows.every((row) => row.problem) ? [{ field, message: `${preview.unit} ${first.line}: ${first.problem}` }] : [];
}

/** The keys to put in sight when the parts are not found without them. */
export function keysToMap(preview) {
  if (!preview?.columns.length) return [];
  const { feedback, responses } = preview.options;
  const roles = preview.rows.flatMap((row) => row.example.map(({ role }) => role));
  const isLacking = feedback ? !roles.length : responses === "expected" && !roles.includes("expected");
  return preview.needs_mapping || isLacking ? partsOf(preview)[0].map((part) => `data.columns.${part}`) : [];
}

export function ColumnChoice({ field, value, onChange }) {
  const columns = useContext(FileColumns);
  if (!columns.length) return null;
  return html`
    <select aria-label="Column for ${field}" value=${columns.includes(value) ? value : ""}
      onChange=${({ target }) => onChange(target.value || undefined)}>
      <option value="">Choose a column</option>
      ${columns.map((column) => html`<option value=${column}>${column}</option>`)}
    </select>
  `;
}

const Example = ({ row: { line, example, problem, notes, ignored_columns: ignored }, unit }) => html`
  <div class="preview">
    <small>${words(unit)} ${line}${ignored.length > 0 && ` · not read: ${ignored.join(", ")}`}</small>
    <dl>${example.map(({ role, content }) => html`<dt><${Role} role=${role} /></dt><dd dir="auto">${content}</dd>`)}</dl>
    ${problem && html`<small class="problem">${problem}</small>`}
    ${notes.map((note) => html`<small>${note}</small>`)}
  </div>
`;

export function Preview({ preview }) {
  if (preview?.unavailable) return html`<${Notice} title="No preview of this file">${preview.unavailable} The job reads it first.<//>`;
  if (!preview?.rows.length) return null;
  const { columns, rows, unit, warnings } = preview;
  const isRefused = preview.error && columns.length > 0 && rows.every((row) => row.problem);
  const showsCells = preview.needs_mapping || isRefused;
  return html`
    <section class="stack file-preview" aria-label="Preview" aria-busy=${!preview.isCurrent}>
      ${!showsCells
        ? html`
            <small>The first examples.${columns.length > 0 && ` The file has the columns ${columns.join(", ")}.`}</small>
            <div class="answers">${rows.map((row) => html`<${Example} row=${row} unit=${unit} />`)}</div>
          `
        : html`
            <small>The file's first rows.${preview.needs_mapping && ` To see examples, name the columns of ${partsOf(preview)[1]}.`}</small>
            <${Table} label="First rows" columns=${columns} rows=${rows.map((row) => row.cells)} />
          `}
      ${warnings.map((warning) => html`<small>The file ${warning}.</small>`)}
    </section>
  `;
}
