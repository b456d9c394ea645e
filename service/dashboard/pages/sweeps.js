// The list of sweeps.
import { get } from "../lib/api.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { memberCounts, sweepLink, sweepTitle } from "../lib/sweeps.js";
import { html, useTitle } from "../lib/ui.js";
import { Ago, Empty, Loaded, Table } from "../parts/basics.js";
import { Status } from "../parts/status.js";

const row = (sweep, showsProject) => [
  html`<a href=${sweepLink(sweep.id)}>${sweepTitle(sweep)}</a>${showsProject && html`<small>${sweep.project}</small>`}`,
  html`<code>${sweep.varied.join(", ")}</code>`,
  html`<${Status} job=${sweep} />`,
  memberCounts(sweep),
  html`<${Ago} time=${sweep.created_at} />`,
];

export function SweepsPage({ query }) {
  useTitle("Sweeps");
  // One for each page that was turned, as the service pages only forward.
  const cursors = query.getAll("cursor");
  const polled = usePolling(() => get("sweeps", { cursor: cursors.at(-1) }), [String(query)], 3);
  const projects = usePolling(() => get("projects"), []).value?.data ?? [];
  const turn = (label, cursor) => html`<a class="button" href=${withQuery("#/sweeps", { cursor })}>${label}</a>`;
  const none = html`
    <${Empty} title="No sweeps yet">
      A sweep runs one spec with several values, and ranks the results. Start one with${" "}
      <code>tuneyard sweep spec.yaml --vary training.learning_rate=1e-5,1e-4</code>
    <//>
  `;
  const table = (page) => html`
    <div class="card">
      <${Table} class="sweeps" label="Sweeps" columns=${["Sweep", "Varies", "Status", "Members", "Created"]}
        rows=${page.data.map((sweep) => row(sweep, projects.length > 1))} />
    </div>
    <div class="actions">
      ${cursors.length > 0 && turn("Newer", cursors.slice(0, -1))}
      ${page.has_more && turn("Older", [...cursors, page.next_cursor])}
    </div>
  `;
  return html`<h1>Sweeps</h1><${Loaded} polled=${polled}>${(page) => (page.data.length || cursors.length ? table(page) : none)}<//>`;
}
