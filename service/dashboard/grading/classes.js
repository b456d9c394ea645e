// Where the mistakes lie: by class, by pair of classes, and by field of JSON.
import { count, percent } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Card, Table } from "../parts/basics.js";

// A larger matrix needs the page's whole width, and a list of its largest cells says more.
const MOST_IN_SMALL_MATRIX = 10;
const MOST_IN_MATRIX = 150;
const MOST_MISTAKES = 100;

/** The matrix has a last column for answers that are no class. */
export const answerLabel = (classes, place) => classes[place]?.label ?? "anything else";

function Classes({ classes, onPick }) {
  const hasBase = classes.some((each) => each.base_recall != null);
  const figures = { Recall: "recall", Precision: "precision", ...(hasBase && { "Base recall": "base_recall", "Base precision": "base_precision" }) };
  const rows = [...classes.entries()]
    .sort(([, one], [, other]) => one.recall - other.recall || other.support - one.support)
    .map(([place, each]) => [
      html`<button class="link" onClick=${() => onPick(place, null)}>${each.label}</button>`,
      count(each.support),
      ...Object.values(figures).map((name) => percent(each[name])),
    ]);
  return html`
    <${Card} title="Classes, weakest first">
      <${Table} class="breakdown" label="Classes" columns=${["Class", "Examples", ...Object.keys(figures)]} rows=${rows} />
    <//>
  `;
}

function Mistakes({ classes, confusion, onPick }) {
  const rows = confusion
    .flatMap((cells, expected) => cells.flatMap((times, answered) => (times && expected !== answered ? [{ expected, answered, times }] : [])))
    .sort((one, other) => other.times - one.times)
    .slice(0, MOST_MISTAKES)
    .map(({ expected, answered, times }) => [
      html`<button class="link" onClick=${() => onPick(expected, answered)}>
        ${classes[expected].label} <span class="muted">→</span> ${answerLabel(classes, answered)}
      </button>`,
      count(times),
    ]);
  return html`
    <${Card} title="Most common mistakes">
      ${rows.length
        ? html`<${Table} class="breakdown" label="Mistakes" columns=${["Expected → answered", "Times"]} rows=${rows} />`
        : html`<p class="muted">None.</p>`}
    <//>
  `;
}

function Matrix({ classes, confusion, onPick }) {
  const mistakes = (place) => classes[place].support - confusion[place][place];
  const places = [...classes.keys()]
    .sort((one, other) => mistakes(other) - mistakes(one))
    .slice(0, MOST_IN_MATRIX)
    .sort((one, other) => one - other);
  const columns = [...places, classes.length];
  function cell(expected, answered) {
    const times = confusion[expected][answered];
    if (!times) return html`<td></td>`;
    const title = `Expected ${classes[expected].label}, answered ${answerLabel(classes, answered)}: ${count(times)}`;
    return html`
      <td class=${expected === answered ? "good" : "error"} style=${{ "--share": times / classes[expected].support }}>
        <button title=${title} aria-label=${title} onClick=${() => onPick(expected, answered)}>${times}</button>
      </td>
    `;
  }
  const heading = (scope, label) => html`<th scope=${scope} title=${label}><span>${label}</span></th>`;
  return html`
    <small>
      Rows are the expected classes, and columns the answers.
      ${places.length < classes.length && ` These are the ${MOST_IN_MATRIX} classes with the most mistakes.`}
    </small>
    <div class="matrix ${classes.length > MOST_IN_SMALL_MATRIX ? "dense" : ""}" tabindex="0" role="group" aria-label="Confusion matrix">
      <table>
        <thead><tr><td></td>${columns.map((place) => heading("col", answerLabel(classes, place)))}</tr></thead>
        <tbody>
          ${places.map((row) => html`<tr>${heading("row", classes[row].label)}${columns.map((column) => cell(row, column))}</tr>`)}
        </tbody>
      </table>
    </div>
  `;
}

/** `onPick` takes the places of an expected class and of an answered one, which may be null. */
export function Labels({ labels, onPick }) {
  const [isOpen, setOpen] = useState(false);
  const shared = { ...labels, onPick };
  const isSmall = labels.classes.length <= MOST_IN_SMALL_MATRIX;
  return html`
    <div class="pair">
      <${Classes} ...${shared} />
      ${isSmall ? html`<${Card} title="Confusion matrix"><${Matrix} ...${shared} /><//>` : html`<${Mistakes} ...${shared} />`}
    </div>
    ${!isSmall &&
    html`<details class="card" onToggle=${({ target }) => setOpen(target.open)}>
      <summary>Confusion matrix of ${count(labels.classes.length)} classes</summary>
      ${isOpen && html`<${Matrix} ...${shared} />`}
    </details>`}
  `;
}

export function JsonFields({ fields }) {
  const hasBase = Object.values(fields).some((field) => field.base != null);
  const rows = Object.entries(fields)
    .sort(([, one], [, other]) => one.model - other.model)
    .map(([path, field]) => [html`<code>${path}</code>`, count(field.count), percent(field.model), ...(hasBase ? [percent(field.base)] : [])]);
  const columns = ["Field", "Examples", ...(hasBase ? ["Tuned", "Base"] : ["Accuracy"])];
  return html`
    <${Card} title="Accuracy by field, weakest first"><${Table} class="breakdown" label="Fields" columns=${columns} rows=${rows} /><//>
  `;
}
