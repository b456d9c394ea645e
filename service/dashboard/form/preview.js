// An upload's columns, and the examples that the spec makes of its first rows.
import { post } from "../lib/api.js";
import { isObject, valueAt } from "../lib/documents.js";
import { words } from "../lib/format.js";
import { usePolling, useSettled } from "../lib/polling.js";
import { createContext, html, useContext } from "../lib/ui.js";
import { Notice, Table } from "../parts/basics.js";
import { mainData } from "./schema.js";

const KEYS_OF_DATA = ["columns", "system", "text_mode", "split_text_by", "format", "encoding"];
const KEYS_OF_SOURCE = ["columns", "encoding", "sheet"];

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
  const named = valueAt(spec, ["evaluation", "graders"]);
  const graders = Array.isArray(named) && !problems.some(({ field }) => field.startsWith("evaluation.graders")) ? named : [];
  const responses = data.from_teacher ? "unused" : spec.kind === "evaluate" && graders.length ? "optional" : "required";
  const options = { ...given(KEYS_OF_DATA, data), ...given(KEYS_OF_SOURCE, entry), graders, responses };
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
    return [{ field, message: `has the columns ${columns.join(", ")}; choose those of the prompt and the response` }];
  }
  const [first] = rows;
  if (error) return [{ field, message: error }];
  return first && rows.every((row) => row.problem) ? [{ field, message: `${preview.unit} ${first.line}: ${first.problem}` }] : [];
}

/** The keys to put in sight when the parts are not found without them. */
export const keysToMap = (preview) => (preview?.needs_mapping ? ["data.columns.prompt", "data.columns.response"] : []);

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
    <dl>${example.map(({ role, content }) => html`<dt>${words(role)}</dt><dd dir="auto">${content}</dd>`)}</dl>
    ${problem && html`<small class="problem">${problem}</small>`}
    ${notes.map((note) => html`<small>${note}</small>`)}
  </div>
`;

export function Preview({ preview }) {
  if (preview?.unavailable) return html`<${Notice} title="No preview of this file">${preview.unavailable} The job reads it first.<//>`;
  if (!preview?.rows.length) return null;
  const { columns, rows, unit, warnings } = preview;
  return html`
    <section class="stack file-preview" aria-label="Preview" aria-busy=${!preview.isCurrent}>
      ${!preview.needs_mapping
        ? html`
            <small>The first examples.${columns.length > 0 && ` The file has the columns ${columns.join(", ")}.`}</small>
            <div class="answers">${rows.map((row) => html`<${Example} row=${row} unit=${unit} />`)}</div>
          `
        : html`
            <small>The file's first rows. To see examples, name the columns of the prompt and the response.</small>
            <${Table} label="First rows" columns=${columns} rows=${rows.map((row) => row.cells)} />
          `}
      ${warnings.map((warning) => html`<small>The file ${warning}.</small>`)}
    </section>
  `;
}
