// Editing a spec, as a form or as JSON. The service checks it at each pause, and its words are the ones shown.
import { post } from "../lib/api.js";
import { differences, isObject, locate, parseExactly } from "../lib/documents.js";
import { words } from "../lib/format.js";
import { feedbackOf, hasRewards, jobLink } from "../lib/jobs.js";
import { useAction, usePolling, useSettled } from "../lib/polling.js";
import { html, useEffect, useMemo, useRef, useState } from "../lib/ui.js";
import { Card, Differences, Notice, Switch, Trouble } from "../parts/basics.js";
import { Fields, idOf } from "./fields.js";
import { FileColumns, Preview, keysToMap, problemsIn, usePreview } from "./preview.js";
import { fieldsSetIn, rowFor, rowsOf } from "./schema.js";
import { dismiss } from "./transfers.js";
import { Transfer, Uploads, useUploads } from "./upload.js";

export const asText = (spec) => JSON.stringify(spec, null, 2);

export function parsed(text) {
  try {
    const spec = parseExactly(text);
    return isObject(spec) ? spec : null;
  } catch {
    return null;
  }
}

/** The spec with its defaults, or its problems. */
export async function validate(text) {
  try {
    return { text, problems: [], spec: (await post("jobs/validate", text)).spec };
  } catch (error) {
    if (!error.problems?.length) throw error;
    return { text, problems: error.problems };
  }
}

/** The keys that are worth a look before any job on preferences or rewards. */
function keysOfLoss(spec, rows) {
  const own = rows.filter(({ path }) => path[0] === "loss").map(({ field }) => field);
  if (feedbackOf(spec)) return [...own, "training.learning_rate"];
  return hasRewards(spec) ? ["loss.group_size", "loss.max_new_tokens", "loss.variant", "training.learning_rate"] : [];
}

/** GRPO's variant sets the defaults of the keys that follow it, and the schema has only plain GRPO's. */
function withVariant(spec, rows) {
  const variant = hasRewards(spec) && spec.loss.variant;
  if (!variant || variant === "grpo") return rows;
  const first = rows.findIndex(({ field }) => field === "loss.variant");
  const follows = ({ path, node }, place) => node && place > first && path[0] === "loss";
  return rows.map((row, place) => (follows(row, place) ? { ...row, node: { ...row.node, default: undefined, unset: `as in ${variant}` } } : row));
}

function Form({ rows, spec, problems, preview, onChange }) {
  const usual = ["name", "resources.gpus_per_node", "evaluation.graders", ...fieldsSetIn(spec), ...keysOfLoss(spec, rows), ...keysToMap(preview)];
  const sectionOf = (row) => (row.path.length > 1 || row.choosesVariant ? row.path[0] : "job");
  const sections = Map.groupBy(rows, (row) => (sectionOf(row) === "model" ? "job" : sectionOf(row)));
  return [...sections].map(
    ([name, own]) => html`
      <fieldset class="section" key=${name}>
        <legend>${words(name)}</legend>
        <div>
          <${FileColumns.Provider} value=${preview?.columns ?? []}>
            <${Fields} rows=${own} usual=${usual} document=${spec} problems=${problems} onChange=${onChange} />
          <//>
          ${name === "data" && html`<${Preview} preview=${preview} />`}
        </div>
      </fieldset>
    `,
  );
}

/** It waits for the uploads, and gives up if one fails, since the job would take the earlier file. */
function useStart(transfers, submit) {
  const [isWaiting, setWaiting] = useState(false);
  const failed = transfers.filter((each) => each.error);
  useEffect(() => {
    if (!isWaiting || (transfers.length && !failed.length)) return;
    setWaiting(false);
    if (!failed.length) submit();
  }, [isWaiting, transfers.length, failed.length]);
  function ask() {
    dismiss(failed);
    if (transfers.length > failed.length) setWaiting(true);
    else submit();
  }
  return { isWaiting, ask, callOff: () => setWaiting(false) };
}

/** `draft` names the text. `original` is the spec of the job that is being run again. */
export function Editor({ schema, draft, text, original, onChange, onDiscard }) {
  const [wantsForm, setWantsForm] = useState(() => parsed(text) !== null);
  const [hasTried, setTried] = useState(false);
  const action = useAction();
  const jsonInput = useRef();
  const spec = useMemo(() => parsed(text), [text]);
  const isForm = wantsForm && spec !== null;
  const rows = spec ? withVariant(spec, rowsOf(schema, spec)) : [];
  const uploads = useUploads(draft, spec, (filled) => onChange(asText(filled)));

  const settled = useSettled(text);
  const checked = usePolling(() => validate(text), [settled]);
  const isCurrent = checked.value?.text === text;
  const refused = checked.value?.problems ?? [];
  const preview = usePreview(spec, refused);
  const found = [...refused, ...problemsIn(preview).filter(({ field }) => !refused.some((each) => each.field === field))];
  // What has not been filled in yet is no mistake until the user tries to start.
  const problems = found.filter((problem) => hasTried || !isForm || problem.message !== "is required");

  function goTo(problem) {
    const row = rowFor(rows, problem);
    // A key inside a list has a control, but no row.
    if (isForm) return row && (document.getElementById(idOf(problem)) ?? document.getElementById(idOf(row)))?.focus();
    const place = locate(text, problem.field);
    if (place) jsonInput.current.setSelectionRange(place.start, place.end);
    jsonInput.current.focus();
  }

  // The same for as long as the spec is, so that trying again after a lost answer makes no second job.
  const idempotencyKey = useMemo(() => crypto.getRandomValues(new Uint32Array(4)).join("-"), [text]);
  async function submit() {
    setTried(true);
    try {
      const job = await post("jobs", text, { "Idempotency-Key": idempotencyKey });
      location.assign(jobLink(job.id));
      onDiscard();
    } catch (error) {
      if (!error.problems?.length) throw Object.assign(error, { text });
      checked.refresh();
      goTo(error.problems[0]);
    }
  }
  const start = useStart(uploads.transfers, () => action.isBusy || action.start(submit));
  function edit(changed) {
    start.callOff();
    onChange(changed);
  }
  function startOver() {
    start.callOff();
    dismiss(uploads.transfers);
    setTried(false);
    onDiscard();
  }

  function listed(problem) {
    const line = !isForm && locate(text, problem.field)?.line;
    const place = [problem.field || "The spec", line && `line ${line}`].filter(Boolean).join(", ");
    return html`<li><button class="link" onClick=${() => goTo(problem)}>${place}</button> ${problem.message}</li>`;
  }
  function chooseView(isFormWanted) {
    setWantsForm(isFormWanted && spec !== null);
    if (isFormWanted && !spec) jsonInput.current.focus();
  }
  const changes = original && checked.value?.spec && differences([original, checked.value.spec]);
  const missing = found.filter((problem) => !problems.includes(problem)).map((problem) => problem.field);
  const isSound = checked.value?.spec && !problems.length && !uploads.transfers.length;
  return html`
    <div class="editor">
      <div class="card">
        <${Switch} label="View" options=${[[true, "Form"], [false, "JSON"]]} value=${isForm} onChange=${chooseView} />
        ${isForm
          ? html`<${Uploads.Provider} value=${uploads}>
              <${Form} rows=${rows} spec=${spec} problems=${problems} preview=${preview} onChange=${(edited) => edit(asText(edited))} />
            <//>`
          : html`<textarea class="json" ref=${jsonInput} aria-label="The spec as JSON" aria-invalid=${problems.length > 0}
              aria-describedby="problems" spellcheck=${false} value=${text} onInput=${({ target }) => edit(target.value)} />`}
        ${!isForm && html`<${Preview} preview=${preview} />`}
      </div>
      <aside class="stack">
        <div class="card">
          <div id="problems" role="status" aria-busy=${!isCurrent}>
            ${problems.length > 0 && html`<ul class="problems">${problems.map(listed)}</ul>`}
            ${missing.length > 0 && html`<p class="muted">Still to fill in: ${missing.join(", ")}.</p>`}
            ${isSound &&
            html`<${Notice} kind=${isCurrent ? "good" : "note"} title=${isCurrent ? "The spec is valid" : "Checking…"}>
              Its data is checked first, before it takes a GPU.
            <//>`}
          </div>
          ${uploads.transfers.map((transfer) => html`<${Transfer} key=${transfer.field} transfer=${transfer} />`)}
          <${Trouble} error=${action.error?.text === text ? action.error : checked.error} />
          <button class="primary" onClick=${start.isWaiting ? start.callOff : start.ask}>
            ${start.isWaiting ? "Do not start yet" : "Start the job"}
          </button>
          ${start.isWaiting && html`<small role="status">The job starts once the upload is done.</small>`}
          <button class="link" onClick=${startOver}>Start over</button>
        </div>
        ${changes?.length > 0 &&
        html`<${Card} title="Changes"><${Differences} label="Changed keys" columns=${["Was", "Now"]} found=${changes} /><//>`}
      </aside>
    </div>
  `;
}
