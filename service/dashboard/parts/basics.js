// The small parts that every page uses.
import { ago, dateTime, specValue, words } from "../lib/format.js";
import { useSettled } from "../lib/polling.js";
import { html, useEffect, useErrorBoundary, useState } from "../lib/ui.js";

export const Notice = ({ kind = "note", title, children }) => html`
  <div class="notice ${kind}" role=${kind === "error" ? "alert" : null}>
    ${title && html`<strong>${title}</strong>`}<span>${children}</span>
  </div>
`;

export const Trouble = ({ error }) => error && html`<${Notice} kind="error">${error.message}<//>`;

/** Its child is a function of the polled value. */
export const Loaded = ({ polled: { value, error }, children: show }) => html`
  <${Trouble} error=${error} />
  ${value === undefined ? !error && html`<p class="loading muted">Loading…</p>` : show(value)}
`;

export function Boundary({ children }) {
  const [error] = useErrorBoundary(reportError);
  return error ? html`<${Notice} kind="error" title="This cannot be shown">${error.message}<//>` : children;
}

export const Empty = ({ title, children }) => html`<div class="card empty"><h2>${title}</h2><p>${children}</p></div>`;

export const Card = ({ title, children }) => html`
  <section class="card" aria-label=${title}><h2>${title}</h2>${children}</section>
`;

/** Each of `values` is a label and its value. */
export const Figures = ({ values }) => html`
  <dl class="figures">
    ${values.filter(Boolean).map(([label, value]) => html`<div key=${label}><dt>${label}</dt><dd>${value}</dd></div>`)}
  </dl>
`;

/** The first cell of each row is its heading. It can take the focus, so that it scrolls by keyboard. */
export const Table = ({ label, columns, rows, class: kind = "" }) => html`
  <div class="scrolls" tabindex="0" role="group" aria-label=${label}>
    <table class=${kind}>
      <thead><tr>${columns.map((column) => html`<th scope="col">${column}</th>`)}</tr></thead>
      <tbody>
        ${rows.map(
          ([heading, ...cells]) =>
            html`<tr><th scope="row">${heading}</th>${cells.map((cell) => html`<td>${cell}</td>`)}</tr>`,
        )}
      </tbody>
    </table>
  </div>
`;

/** Takes what `differences` gives. */
export const Differences = ({ label, columns, found }) => {
  const code = (text) => html`<code>${text}</code>`;
  const rows = found.map(({ path, values }) => [path.join("."), ...values.map(specValue)].map(code));
  return html`<${Table} class="keys" label=${label} columns=${["Key", ...columns]} rows=${rows} />`;
};

const TONES = { chosen: "good", desirable: "good", rejected: "error", undesirable: "error", expected: "expected" };

/** A message's role. It stands out if it says what becomes of an answer. */
export const Role = ({ role }) => (Object.hasOwn(TONES, role) ? html`<span class="badge ${TONES[role]}">${words(role)}</span>` : words(role));

export const Ago = ({ time }) => html`<time datetime=${time} title=${dateTime(time)}>${ago(time)}</time>`;

export const Check = ({ checked, onChange, children }) => html`
  <label class="check">
    <input type="checkbox" checked=${checked} onChange=${(event) => onChange(event.target.checked)} />${children}
  </label>
`;

/** It tells of what is typed at each pause. */
export function Search({ label, placeholder, value, onChange }) {
  const [text, setText] = useState(value);
  const settled = useSettled(text);
  useEffect(() => setText((typed) => (value === settled ? typed : value)), [value]);
  useEffect(() => void (settled !== value && onChange(settled)), [settled]);
  const onInput = (event) => setText(event.target.value);
  return html`<input type="search" aria-label=${label} placeholder=${placeholder} value=${text} onInput=${onInput} />`;
}

/** One of `options`, which are pairs of a value and its label. */
export const Switch = ({ label, options, value, onChange }) => html`
  <div class="switch" role="group" aria-label=${label}>
    ${options.map(
      ([option, text]) =>
        html`<button type="button" aria-pressed=${option === value} onClick=${() => onChange(option)}>${text}</button>`,
    )}
  </div>
`;
