// The question before a deletion, with the jobs that came from what would go.
import { counted } from "../lib/format.js";
import { jobLink, jobTitle } from "../lib/jobs.js";
import { getLineage } from "../lib/lineage.js";
import { usePolling } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Loaded, Notice } from "./basics.js";
import { Dialog } from "./dialog.js";

const MOST_SHOWN = 5;

/** Children that go along with their parent do not count. */
async function loadDependents(ids) {
  const all = await Promise.all(ids.map(getLineage));
  const kept = all.flatMap((each) => each.children).filter(({ id }) => !ids.includes(id));
  const children = [...new Map(kept.map((child) => [child.id, child])).values()];
  const unlisted = all.reduce((sum, each) => sum + each.child_count - each.children.length, 0);
  return { children, count: children.length + unlisted, aliases: all.flatMap((each) => each.aliases ?? []) };
}

const Dependents = ({ children, count, aliases }) => html`
  ${aliases.length > 0 &&
  html`<${Notice} kind="error" title="Named by ${aliases.join(", ")}">Move or remove every such alias first.<//>`}
  ${count > 0 &&
  html`<${Notice} kind="warning" title="${counted(count, "job")} came from it">
    ${children.slice(0, MOST_SHOWN).map((job) => html`<a href=${jobLink(job.id)}>${jobTitle(job)}</a><br />`)}
    They keep their results, but can no longer be resumed or rerun.
  <//>`}
`;

/** `ids` are the jobs or the file that would go. It cannot be confirmed before their children are shown. */
export function DeleteDialog({ ids, children, ...dialog }) {
  const polled = usePolling(() => loadDependents(ids), []);
  return html`
    <${Dialog} isDangerous isBlocked=${!polled.value || polled.value.aliases.length > 0} ...${dialog}>
      ${children}
      <${Loaded} polled=${polled}>${Dependents}<//>
    <//>
  `;
}
