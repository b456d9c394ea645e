// A project's aliases, and each one's history.
import { get, request } from "../lib/api.js";
import { jobLink } from "../lib/jobs.js";
import { aliasLink, aliasPath } from "../lib/lineage.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { html, useState, useTitle } from "../lib/ui.js";
import { Ago, Empty, Loaded, Table } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";

const COLUMNS = ["Job", "Changed", "By"];

const cells = (alias) => [
  alias.job ? html`<a href=${jobLink(alias.job)}><code>${alias.job}</code></a>` : "Removed",
  html`<${Ago} time=${alias.changed_at} />`,
  alias.changed_by,
];

export function AliasesPage({ query }) {
  useTitle("Aliases");
  const project = query.get("project");
  const polled = usePolling(() => get("aliases", { project }), [project], 3);
  const { data: projects = [], own } = usePolling(() => get("projects"), []).value ?? {};
  const choose = (event) => location.replace(withQuery("#/aliases", { project: event.target.value }));
  const none = html`
    <${Empty} title="No aliases yet">
      An alias such as <code>tickets:production</code> points at a job. Set one on the page of a job that has succeeded.
    <//>
  `;
  const row = (alias) => [html`<a href=${aliasLink(alias.name, alias.project)}>${alias.name}</a>`, ...cells(alias)];
  const table = (aliases) => html`<div class="card"><${Table} label="Aliases" columns=${["Alias", ...COLUMNS]} rows=${aliases.map(row)} /></div>`;
  return html`
    <div class="heading">
      <h1>Aliases</h1>
      ${projects.length > 1 &&
      html`<select aria-label="Project" value=${project ?? own} onChange=${choose}>
        ${projects.map(({ name }) => html`<option value=${name}>${name}</option>`)}
      </select>`}
    </div>
    <${Loaded} polled=${polled}>${({ data }) => (data.length ? table(data) : none)}<//>
  `;
}

export function AliasPage({ name, query }) {
  useTitle(name);
  const [project, cursor] = [query.get("project"), query.get("cursor")];
  const polled = usePolling(() => get(aliasPath(name, "/history"), { project, cursor }), [String(query)], 3);
  const [isAsking, setIsAsking] = useState(false);
  const remove = () => request(withQuery(aliasPath(name), { project }), { method: "DELETE" }).then(polled.refresh);
  const history = (page) => html`
    <div class="card">
      <${Table} label="History" columns=${["Revision", ...COLUMNS]} rows=${page.data.map((each) => [each.revision, ...cells(each)])} />
    </div>
    <div class="actions">
      ${cursor && html`<a class="button" href=${aliasLink(name, project)}>Newest</a>`}
      ${page.has_more && html`<a class="button" href=${withQuery(`#/aliases/${name}`, { project, cursor: page.next_cursor })}>Older</a>`}
    </div>
  `;
  return html`
    <div class="heading">
      <div><h1>${name}</h1><small>The jobs that it has pointed at. To move it, set it on another job's page.</small></div>
      ${!cursor && polled.value?.data[0]?.job && html`<button onClick=${() => setIsAsking(true)}>Remove</button>`}
    </div>
    <${Loaded} polled=${polled}>${history}<//>
    ${isAsking &&
    html`<${Dialog} title="Remove ${name}?" confirm="Remove the alias" isDangerous onConfirm=${remove} onClose=${() => setIsAsking(false)}>
      <p>Whatever names it is refused from then on. Its job and its history stay.</p>
    <//>`}
  `;
}
