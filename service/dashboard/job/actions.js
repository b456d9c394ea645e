// The buttons that steer a job.
import { Fields } from "../form/fields.js";
import { loadSchema, rowsOf } from "../form/schema.js";
import { jobPath, post, request } from "../lib/api.js";
import { differences } from "../lib/documents.js";
import { count } from "../lib/format.js";
import { hasEnded, jobTitle, trains } from "../lib/jobs.js";
import { useAction, usePolling } from "../lib/polling.js";
import { html, useState } from "../lib/ui.js";
import { Trouble } from "../parts/basics.js";
import { DeleteDialog } from "../parts/deletion.js";
import { Dialog } from "../parts/dialog.js";
import { Export } from "./export.js";
import { Edit, Rerun, SetAlias } from "./lineage.js";

const USUAL_RESOURCES = ["gpus_per_node", "nodes", "pool", "time_limit_minutes"].map((key) => `resources.${key}`);

function Resume({ job, onChange, onClose }) {
  const { value: schema } = usePolling(loadSchema, []);
  const [document, setDocument] = useState({ resources: job.spec.resources });
  const [problems, setProblems] = useState([]);
  const rows = schema ? rowsOf(schema, document).filter((row) => row.path[0] === "resources") : [];

  async function resume() {
    // Only changes are sent, or the job would forget what it learned from running out of memory.
    const fallback = (key) => rows.find((row) => row.path[1] === key).node.default ?? null;
    const changes = differences([job.spec.resources, document.resources]);
    const resources = Object.fromEntries(changes.map(({ path: [key], values }) => [key, values[1] ?? fallback(key)]));
    try {
      onChange(await post(jobPath(job.id, "/resume"), JSON.stringify({ resources })));
    } catch (error) {
      setProblems(error.problems ?? []);
      throw error;
    }
  }
  const start = job.checkpoint_step == null ? "from the start" : `from step ${count(job.checkpoint_step)}`;
  return html`
    <${Dialog} title="Resume ${jobTitle(job)}" confirm="Resume" onConfirm=${resume} onClose=${onClose}>
      <p>It goes on ${start}. Other resources change its speed, and not its result.</p>
      <${Fields} rows=${rows} usual=${USUAL_RESOURCES} document=${document} problems=${problems} onChange=${setDocument} />
    <//>
  `;
}

const Cancel = ({ job, onChange, onClose }) => html`
  <${Dialog} title="Cancel ${jobTitle(job)}?" confirm="Cancel the job" isDangerous onClose=${onClose}
    onConfirm=${() => post(jobPath(job.id, "/cancel")).then(onChange)}>
    <p>${job.spec.kind === "serve" ? "The next chat starts another." : "Its checkpoints are kept, and it can be resumed."}</p>
  <//>
`;

const Delete = ({ job, onClose }) => html`
  <${DeleteDialog} ids=${[job.id]} title="Delete ${jobTitle(job)}?" confirm="Delete the job" onClose=${onClose}
    onConfirm=${() => request(jobPath(job.id), { method: "DELETE" }).then(() => location.replace("#/jobs"))}>
    <p>Its model, checkpoints and log go with it. This cannot be undone.</p>
  <//>
`;

export function Actions({ job, onChange }) {
  const [asked, setAsked] = useState(null);
  const action = useAction();
  const ask = (dialog) => () => setAsked({ dialog });
  // A dialog tells of its closing a little later, when the next may be open.
  const forget = () => setAsked((open) => (open === asked ? null : open));
  const pause = () => action.start(() => post(jobPath(job.id, "/pause")).then(onChange));
  const isStopping = job.cancel_requested || job.pause_requested;
  const serves = job.spec.kind === "serve";
  return html`
    <div class="actions">
      <button onClick=${ask(Edit)}>Edit</button>
      ${job.status === "succeeded" && !serves && html`<button onClick=${ask(SetAlias)}>Set an alias</button>`}
      ${["queued", "running"].includes(job.status) && !serves && html`<button disabled=${isStopping} onClick=${pause}>Pause</button>`}
      ${["paused", "failed", "cancelled"].includes(job.status) && !serves && html`<button onClick=${ask(Resume)}>Resume</button>`}
      ${hasEnded(job)
        ? html`<button onClick=${ask(Delete)}>Delete</button>`
        : html`<button disabled=${job.cancel_requested} onClick=${ask(Cancel)}>Cancel</button>`}
      ${job.status === "succeeded" && trains(job) && html`<button onClick=${ask(Export)}>Export</button>`}
      ${job.status === "succeeded" && !serves && job.spec.kind !== "export" && html`<a class="button" href="#/new?from=${job.id}&kind=evaluate">Evaluate on other data</a>`}
      ${job.status === "succeeded" && trains(job) && !job.spec.compression &&
      html`<a class="button" href="#/new?from=${job.id}&kind=next">Tune on preferences or rewards</a>`}
      ${hasEnded(job) && !serves && html`<button onClick=${ask(Rerun)}>Rerun</button>`}
      <a class="button" href="#/new?from=${job.id}">Run again with changes</a>
    </div>
    <${Trouble} error=${action.error} />
    ${asked && html`<${asked.dialog} key=${asked} job=${job} onChange=${onChange} onClose=${forget} />`}
  `;
}
