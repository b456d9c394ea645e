// The control for one key. An empty one leaves the key out, so that its default applies.
import { isSame, parseExactly } from "../lib/documents.js";
import { specValue } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

const choicesOf = (kind) => kind.enum ?? ("const" in kind ? [kind.const] : kind.type === "boolean" ? [true, false] : null);
const takes = (node, ...types) => node.kinds.some((kind) => types.includes(kind.type));

/** Text that is not of a type that the key takes stays text, for the service to refuse in its own words. */
function parse(text, node) {
  const trimmed = text.trim();
  if (!trimmed) return undefined;
  if (!node.variants.length && node.kinds.every((kind) => kind.type === "string")) return text;
  if (takes(node, "number", "integer") && NUMBER.test(trimmed) && Number.isFinite(Number(trimmed))) return Number(trimmed);
  try {
    return /^([[{]|null$)/.test(trimmed) ? parseExactly(trimmed) : trimmed;
  } catch {
    return trimmed;
  }
}

/** It keeps what was typed, such as `2e-` on the way to `2e-5`, for as long as that stands for the value. */
function Typed({ tag, read, write, value, onChange, ...attributes }) {
  const [typed, setTyped] = useState(null);
  function onInput({ target }) {
    setTyped(target.value);
    onChange(read(target.value));
  }
  const text = typed !== null && isSame(read(typed), value) ? typed : write(value);
  return html`<${tag} ...${attributes} spellcheck=${false} autocomplete="off" value=${text} onInput=${onInput} />`;
}

/** `options` are pairs of a value and its label. A value that is not among them is shown too. */
function Select({ options, value, onChange, ...attributes }) {
  const all = options.some(([option]) => isSame(option, value)) ? options : [...options, [value, specValue(value)]];
  return html`
    <select ...${attributes} value=${all.findIndex(([option]) => isSame(option, value))}
      onChange=${({ target }) => onChange(all[target.value][0])}>
      ${all.map(([, label], index) => html`<option value=${index}>${label}</option>`)}
    </select>
  `;
}

/** Another variant has other keys, so the section starts afresh. */
export function VariantInput({ node, variant, value, ...attributes }) {
  const fresh = ({ type }) => (type ? { type } : {});
  const options = node.variants.map((each) => [fresh(each), each.type ?? "on"]);
  if (node.isNullable) options.unshift([undefined, "none"]);
  return html`<${Select} options=${options} value=${variant ? fresh(variant) : (value ?? undefined)} ...${attributes} />`;
}

/** `node.unset` says what leaving the key out means, where its default depends on another. */
export function ValueInput({ node, value, ...attributes }) {
  const given = value === null && node.isNullable && node.default == null ? undefined : value;
  if (node.kinds.length && !node.variants.length && node.kinds.every(choicesOf)) {
    const options = [...new Set([node.default, ...node.kinds.flatMap(choicesOf)])];
    const labelled = options.map((option, index) => [option, index ? String(option) : `${option ?? node.unset ?? "none"} (default)`]);
    return html`<${Select} options=${labelled} value=${given === undefined ? node.default : given} ...${attributes} />`;
  }
  const isListOfLines = (list) => Array.isArray(list) && list.every((each) => typeof each === "string" && !each.includes("\n"));
  if (node.kinds.every((kind) => kind.items?.type === "string") && node.kinds.length && isListOfLines(given ?? [])) {
    const read = (text) => text.split("\n").filter((line) => line.trim());
    return html`<${Typed} tag="textarea" rows="2" placeholder="One on each line" read=${read}
      write=${(lines = []) => lines.join("\n")} value=${given} ...${attributes} />`;
  }
  const isLong = node.kinds.some((kind) => kind.maxLength > 10_000);
  const write = (each) => (each === undefined ? "" : each === null ? "null" : specValue(each));
  return html`<${Typed} tag=${isLong ? "textarea" : "input"} placeholder=${node.unset ?? write(node.default)}
    read=${(text) => parse(text, node)} write=${write} value=${given} ...${attributes} />`;
}
