// A job's labels and aliases, what it came from, and what came from it.
import { get, jobPath, post } from "../lib/api.js";
import { count } from "../lib/format.js";
import { jobLink, jobTitle } from "../lib/jobs.js";
import { aliasLink, aliasPath, send } from "../lib/lineage.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { html, useState } from "../lib/ui.js";
import { Notice } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";

const FIRST_CHILDREN = 5;

const Text = ({ label, hint, tag = "input", value, onChange, ...more }) => html`
  <div class="field">
    <label for="label-${label}">${label}</label>
    <${tag} id="label-${label}" value=${value} onInput=${(event) => onChange(event.target.value)} ...${more} />
    ${hint && html`<small>${hint}</small>`}
  </div>
`;

export function Edit({ job, onChange, onClose }) {
  const [before] = useState(job);
  const [name, setName] = useState(job.name ?? "");
  const [tags, setTags] = useState(job.tags.join(", "));
  const [notes, setNotes] = useState(job.notes);
  // Only changes are sent, so that someone else's stay.
  function save() {
    const typed = tags.split(/[\s,]+/).filter(Boolean);
    const changes = {
      name: name === (before.name ?? "") ? undefined : name.trim() || null,
      notes: notes === before.notes ? undefined : notes,
      add_tags: typed.filter((tag) => !before.tags.includes(tag)),
      remove_tags: before.tags.filter((tag) => !typed.includes(tag)),
    };
    return send("PATCH", jobPath(job.id), changes).then(onChange);
  }
  return html`
    <${Dialog} title="Edit ${jobTitle(before)}" confirm="Save" onConfirm=${save} onClose=${onClose}>
      <${Text} label="Name" value=${name} onChange=${setName} />
      <${Text} label="Tags" hint="With commas or spaces between them." value=${tags} onChange=${setTags} />
      <${Text} label="Notes" tag="textarea" rows="5" value=${notes} onChange=${setNotes} />
    <//>
  `;
}

export function SetAlias({ job, onChange, onClose }) {
  const { project } = job;
  const [typed, setTyped] = useState("");
  const known = usePolling(() => get("aliases", { project }), []).value?.data ?? [];
  const taken = known.find((each) => each.name === typed.trim() && each.job !== job.id);
  const save = () => send("PUT", withQuery(aliasPath(typed.trim()), { project }), { job: job.id }).then(onChange);
  return html`
    <${Dialog} title="Point an alias at ${jobTitle(job)}" confirm=${taken ? "Move the alias" : "Set the alias"}
      isBlocked=${!typed.trim()} onConfirm=${save} onClose=${onClose}>
      <${Text} label="Alias" placeholder="tickets:production" list="aliases" value=${typed} onChange=${setTyped}
        hint="It works wherever job:${job.id} does, and keeps the job from being deleted." />
      <datalist id="aliases">${known.map(({ name }) => html`<option value=${name}></option>`)}</datalist>
      ${taken &&
      html`<${Notice} kind="warning">
        It points at <a href=${jobLink(taken.job)}>${taken.job}</a> now. Jobs that are already submitted keep that one.
      <//>`}
    <//>
  `;
}

export function Rerun({ job, onClose }) {
  const [headers] = useState({ "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") });
  const start = () => post(jobPath(job.id, "/rerun"), undefined, headers).then(({ id }) => location.assign(jobLink(id)));
  return html`
    <${Dialog} title="Rerun ${jobTitle(job)}?" confirm="Start the rerun" onConfirm=${start} onClose=${onClose}>
      <p>A new job, with the same spec, data and models. If any of them has changed, it stops and says which.</p>
    <//>
  `;
}

export const Tags = ({ job }) =>
  job.tags.map((tag) => html`<a class="badge tag" href=${withQuery("#/jobs", { tag })}>${tag}</a>`);

export const Aliases = ({ names, project }) =>
  names.map((name) => html`<a class="badge alias" href=${aliasLink(name, project)}>${name}</a>`);

function Relative({ job }) {
  const use = `as ${job.key}${job.step ? ` at step ${count(job.step)}` : ""}${job.alias ? `, by ${job.alias}` : ""}`;
  const name = job.status ? html`<a href=${jobLink(job.id)}>${jobTitle(job)}</a>` : html`<code>${job.id}</code>`;
  const facts = [job.kind !== "train" && job.kind, job.status !== "succeeded" && (job.status ?? "deleted"), use];
  return html`<li>${name} <span class="muted">${facts.filter(Boolean).join(" · ")}</span></li>`;
}

const File = ({ file }) => html`
  <li>
    ${file.filename ?? html`<code>${file.id}</code>`}${" "}
    <span class="muted" title=${file.sha256 && `SHA-256 ${file.sha256}`}>${file.filename ? "" : "deleted · "}as ${file.key}</span>
  </li>
`;

export function Lineage({ job, lineage }) {
  const [showsAll, setShowsAll] = useState(false);
  const { parents = [], files = [], children = [], child_count: total = 0 } = lineage ?? {};
  const shown = showsAll ? children : children.slice(0, FIRST_CHILDREN);
  const more =
    shown.length < children.length
      ? html`<li><button class="link" onClick=${() => setShowsAll(true)}>${count(total - shown.length)} more</button></li>`
      : total > shown.length && html`<li class="muted">and ${count(total - shown.length)} older ones</li>`;
  const relatives = (jobs) => jobs.map((each) => html`<${Relative} job=${each} />`);
  const rows = [
    job.notes && ["Notes", html`<p>${job.notes}</p>`],
    job.rerun_of && ["Rerun of", html`<a href=${jobLink(job.rerun_of)}><code>${job.rerun_of}</code></a>`],
    parents.length && ["Parents", html`<ul>${relatives(parents)}</ul>`],
    files.length && ["Files", html`<ul>${files.map((file) => html`<${File} file=${file} />`)}</ul>`],
    total && ["Children", html`<ul>${relatives(shown)}${more}</ul>`],
  ].filter(Boolean);
  if (!rows.length) return null;
  return html`
    <section class="card" aria-label="Lineage">
      <dl class="lineage">${rows.map(([label, value]) => html`<div key=${label}><dt>${label}</dt><dd>${value}</dd></div>`)}</dl>
    </section>
  `;
}
