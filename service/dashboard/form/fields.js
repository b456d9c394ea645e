// A spec as labelled fields, each with its own problems.
import { isObject, valueAt, withValue } from "../lib/documents.js";
import { specValue } from "../lib/format.js";
import { hasRewards } from "../lib/jobs.js";
import { graderName, namedGraders, rewardName } from "../lib/scores.js";
import { html, useRef, useState } from "../lib/ui.js";
import { ValueInput, VariantInput } from "./inputs.js";
import { ColumnChoice } from "./preview.js";
import { fieldsSetIn, isDataSource, rowFor, rowsOf } from "./schema.js";
import { Upload } from "./upload.js";

export const idOf = (row) => `field-${row.field}`;

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? html`<code>${part}</code>` : part));

function Unknown({ row, value, suggestion, document, onChange, ...attributes }) {
  const removed = () => withValue(document, row.path, undefined);
  const rename = () => onChange(withValue(removed(), suggestion.split("."), value));
  return html`
    <input readonly value=${specValue(value)} ...${attributes} />
    <div class="upload">
      ${suggestion && html`<button type="button" onClick=${rename}>Use ${suggestion}</button>`}
      <button type="button" onClick=${() => onChange(removed())}>Remove</button>
    </div>
  `;
}

/** A list of sections, such as graders, or the word that stands in its place. */
function Sections({ row: { node, path, field }, value, problems, onChange, ...attributes }) {
  const item = node.item();
  const add = () => onChange([...(Array.isArray(value) ? value : []), { type: item.variants[0].type }]);
  function section(each, index) {
    // Paths lead only through objects, so each section is edited in a document of its own.
    const own = [...path, String(index)];
    const document = withValue({}, own, each);
    const rows = rowsOf(item, each, own);
    const kept = field === "loss.rewards" ? ["name", "weight"] : [];
    const usual = [own, ...kept.map((key) => [...own, key])].map((keys) => keys.join("."));
    function change(changed) {
      const edited = valueAt(changed, own);
      // Another type starts afresh, but a reward is still the same reward.
      const carried = edited.type === each.type ? [] : kept.filter((key) => key in each).map((key) => [key, each[key]]);
      onChange(value.with(index, { ...edited, ...Object.fromEntries(carried) }));
    }
    return html`
      <fieldset class="item" key="${index} of ${value.length}" aria-label=${own.join(".")}>
        <${Fields} rows=${rows} depth=${own.length} usual=${[...usual, ...fieldsSetIn(document)]} document=${document}
          problems=${problems} onChange=${change} />
        <button type="button" class="link" onClick=${() => onChange(value.toSpliced(index, 1))}>Remove</button>
      </fieldset>
    `;
  }
  const word = typeof node.default === "string" && node.default;
  return html`
    ${Array.isArray(value) && value.map(section)}
    <div class="upload">
      ${word &&
      html`<select ...${attributes} value=${Array.isArray(value) ? "list" : ""} onChange=${({ target }) => onChange(target.value ? [] : undefined)}>
        <option value="">${word} (default)</option>
        <option value="list">${value?.length && Array.isArray(value) ? "these" : "none"}</option>
      </select>`}
      <button type="button" id=${word ? null : attributes.id} aria-label="Add to ${field}" onClick=${add}>Add</button>
    </div>
  `;
}

/** The schema knows the losses, but not what this spec calls its graders. */
function withGraderNames(node, document) {
  const names = [hasRewards(document) && rewardName(document), ...namedGraders(document).map(graderName)].filter(Boolean);
  return { ...node, kinds: [...node.kinds.filter((kind) => kind.enum), { enum: names }] };
}

function Field({ row, depth, document, problems, onChange }) {
  const { path, field } = row;
  const node = field === "evaluation.metric" && row.node ? withGraderNames(row.node, document) : row.node;
  const id = idOf(row);
  const label = path.length > depth ? path.slice(depth).join(".") : row.choosesVariant ? "type" : field;
  const value = valueAt(document, path);
  const set = (changed) => onChange(withValue(document, path, changed));
  const shared = { id, value, "aria-label": field, "aria-invalid": problems.length > 0, "aria-describedby": `${id}-notes` };
  const isSource = node && isDataSource(node);
  const isColumn = node && field.startsWith("data.columns.") && field !== "data.columns.ignore";
  const isList = node?.item() && (Array.isArray(value) ? value.every(isObject) : (value ?? node.default) === node.default);
  // Those of a list's sections are shown there.
  const ownProblems = problems.filter((problem) => !isList || problem.field === field);

  let control;
  if (!node) {
    const suggestion = problems[0]?.suggestion;
    control = html`<${Unknown} row=${row} suggestion=${suggestion} document=${document} onChange=${onChange} ...${shared} />`;
  } else if (row.choosesVariant) {
    control = html`<${VariantInput} node=${node} variant=${row.variant} onChange=${set} ...${shared} />`;
  } else if (isList) {
    control = html`<${Sections} row=${row} problems=${problems} onChange=${set} ...${shared} />`;
  } else {
    control = html`<${ValueInput} node=${node} onChange=${set} ...${shared} />`;
  }
  const description = node?.description ?? row.variant?.description;
  const isWide = isSource || isList || node?.kinds.some((kind) => kind.maxLength > 1000 || kind.items?.type === "string");
  return html`
    <div class="field ${isWide ? "wide" : ""}">
      <label for=${id}>${label}${row.isRequired && html`<span class="muted"> (required)</span>`}</label>
      ${control}
      ${isColumn && html`<${ColumnChoice} field=${field} value=${value} onChange=${set} />`}
      ${isSource && html`<${Upload} field=${field} value=${value} onChange=${set} />`}
      <div id="${id}-notes">
        ${ownProblems.map((problem) => html`<small class="problem">${problem.message}</small>`)}
        ${!ownProblems.length && description && html`<small>${withCode(description)}</small>`}
      </div>
    </div>
  `;
}

/** It shows the rows that are `usual`, required or wrong, and the others on request. */
export function Fields({ rows, depth = 1, usual, document, problems, onChange }) {
  const [showsAll, setShowsAll] = useState(false);
  // Once shown, a field stays, or it would vanish under the hands of whoever mends it.
  const shown = useRef(new Set()).current;
  const problemsOf = (row) => problems.filter((problem) => rowFor(rows, problem) === row);
  for (const row of rows) {
    const isUsual = usual.some((field) => rowFor(rows, { field }) === row) || (row.choosesVariant && row.path.length === 1);
    if (isUsual || row.isRequired || problemsOf(row).length) shown.add(row.field);
  }
  const others = rows.filter((row) => !shown.has(row.field));
  const field = (row) =>
    html`<${Field} key=${row.field} row=${row} depth=${depth} document=${document} problems=${problemsOf(row)} onChange=${onChange} />`;
  return html`
    <div class="fields">${rows.filter((row) => showsAll || shown.has(row.field)).map(field)}</div>
    ${(others.length > 0 || showsAll) &&
    html`<button type="button" class="link" aria-expanded=${showsAll} onClick=${() => setShowsAll(!showsAll)}>
      ${showsAll ? "Show fewer" : `Show ${others.length} more`}
    </button>`}
  `;
}
