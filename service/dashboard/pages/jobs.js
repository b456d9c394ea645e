// The list of jobs. Its filters are in the address, so that a view can be bookmarked.
import { get } from "../lib/api.js";
import { count, number, percent, words } from "../lib/format.js";
import { STATUSES, exportsEarlierStep, feedbackOf, hasRewards, heldOutFigures, jobLink, jobTitle, methods, modelName, preferenceAccuracy } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { firstScore } from "../lib/scores.js";
import { html, useState, useTitle } from "../lib/ui.js";
import { Ago, Empty, Loaded, Search, Switch } from "../parts/basics.js";
import { Progress, Status } from "../parts/status.js";
import { MOST_COMPARED } from "./compare.js";

const FILTERS = ["status", "name", "model", "project"];

const Choice = ({ label, options, value, onChange }) => html`
  <select aria-label=${label} value=${value} onChange=${(event) => onChange(event.target.value)}>
    <option value="">All ${label.toLowerCase()}s</option>
    ${[...new Set([...options, value])].filter(Boolean).map((each) => html`<option value=${each}>${each}</option>`)}
  </select>
`;

function Filters({ filters, projects, jobs }) {
  const set = (name) => (value) => location.replace(withQuery("#/jobs", { ...filters, [name]: value }));
  const bound = (name) => ({ value: filters[name], onChange: set(name) });
  const statuses = [["", "All"], ...STATUSES.map((status) => [status, words(status)])];
  const known = usePolling(() => get("jobs/models"), []).value?.data ?? [];
  // A job that came after the page did may have a new one.
  const models = [...known, ...jobs.map((job) => modelName(job.spec))];
  const names = projects.map(({ name }) => name);
  return html`
    <div class="toolbar" role="search">
      <${Switch} label="Status" options=${statuses} ...${bound("status")} />
      <${Search} label="Name or id" placeholder="Search by name or id" ...${bound("name")} />
      <${Choice} label="Model" options=${models} ...${bound("model")} />
      ${names.length > 1 && html`<${Choice} label="Project" options=${names} ...${bound("project")} />`}
    </div>
  `;
}

const atStep = (job) => exportsEarlierStep(job) && html`<small>at step ${count(job.summary.exported_step)}</small>`;

function FirstScore({ job }) {
  const accuracy = preferenceAccuracy(job);
  const score = firstScore(job) ?? (accuracy != null && { name: "preference accuracy", model: accuracy, format: percent });
  if (!score) return html`<td class="unscored">–</td>`;
  const base = score.base != null && `, base ${score.format(score.base)}`;
  return html`<td><strong>${score.format(score.model)}</strong><small>${score.name}${base}</small>${hasRewards(job.spec) && atStep(job)}</td>`;
}

/** GRPO's loss says little, and it has no held-out one. On preferences, the cross-entropy is not what is trained. */
function Losses({ job }) {
  const { loss, reward } = job.progress;
  if (hasRewards(job.spec)) return html`<td>${number(reward)}${reward != null && html`<small>reward</small>`}</td><td>–</td>`;
  const heldOut = heldOutFigures(job)[feedbackOf(job.spec) ? "eval_objective" : "eval_loss"];
  return html`<td>${number(loss)}</td><td>${number(heldOut)}${atStep(job)}</td>`;
}

function Row({ job, showsProject, isChosen, onToggle }) {
  const reason = job.waiting?.message ?? job.error?.message;
  return html`
    <tr class=${isChosen ? "chosen" : ""}>
      <td><input type="checkbox" aria-label="Compare ${jobTitle(job)}" checked=${isChosen} onChange=${onToggle} /></td>
      <th scope="row">
        <a href=${jobLink(job.id)}>${jobTitle(job)}</a>
        <small>${[showsProject && job.project, modelName(job.spec), methods(job.spec)].filter(Boolean).join(" · ")}</small>
      </th>
      <td><${Status} job=${job} /></td>
      <td>${reason ? html`<small class="reason" title=${reason}>${reason}</small>` : html`<${Progress} job=${job} />`}</td>
      <${Losses} job=${job} />
      <${FirstScore} job=${job} />
      <td><${Ago} time=${job.created_at} /></td>
    </tr>
  `;
}

/** A search can give an empty page that has more behind it. */
async function loadPage(filters, cursor) {
  const { name: search, ...others } = filters;
  const page = await get("jobs", { ...others, search, cursor });
  return page.data.length || !page.has_more ? page : loadPage(filters, page.next_cursor);
}

export function JobsPage({ query }) {
  useTitle("Jobs");
  const filters = Object.fromEntries(FILTERS.map((name) => [name, query.get(name) ?? ""]));
  // One for each page that was turned, as the service pages only forward.
  const cursors = query.getAll("cursor");
  const polled = usePolling(() => loadPage(filters, cursors.at(-1)), [String(query)], 2);
  const projects = usePolling(() => get("projects"), []).value?.data ?? [];
  const [chosen, setChosen] = useState([]);
  const toggle = (id) => setChosen(chosen.includes(id) ? chosen.filter((each) => each !== id) : [...chosen, id]);
  const canCompare = chosen.length > 1 && chosen.length <= MOST_COMPARED;
  const compare = () => location.assign(withQuery("#/compare", { job: chosen }));

  const turn = (label, cursor) =>
    html`<a class="button" href=${withQuery("#/jobs", { ...filters, cursor })} onClick=${() => scrollTo(0, 0)}>${label}</a>`;
  const none = () =>
    query.size
      ? html`<${Empty} title="No job matches"><a href="#/jobs">Show all jobs</a><//>`
      : html`<${Empty} title="No jobs yet"><a href="#/new">Start one</a> from a preset and a file of examples.<//>`;
  const table = (page) => html`
    <table class="card jobs" aria-label="Jobs">
      <thead>
        <tr>
          <td></td>
          ${["Job", "Status", "Progress", "Training loss", "Held-out loss", "Score", "Created"].map((name) => html`<th scope="col">${name}</th>`)}
        </tr>
      </thead>
      <tbody>
        ${page.data.map(
          (job) => html`<${Row} key=${job.id} job=${job} showsProject=${projects.length > 1}
            isChosen=${chosen.includes(job.id)} onToggle=${() => toggle(job.id)} />`,
        )}
      </tbody>
    </table>
    <div class="actions">
      ${cursors.length > 1 && turn("Newest", [])}
      ${cursors.length > 0 && turn("Newer", cursors.slice(0, -1))}
      ${page.has_more && turn("Older", [...cursors, page.next_cursor])}
    </div>
  `;
  return html`
    <div class="heading">
      <h1>Jobs</h1>
      <div class="actions">
        <span class="muted">${canCompare ? `${chosen.length} chosen` : `Tick 2 to ${MOST_COMPARED} jobs`}</span>
        <button class=${canCompare ? "primary" : ""} disabled=${!canCompare} onClick=${compare}>Compare</button>
      </div>
    </div>
    <${Filters} filters=${filters} projects=${projects} jobs=${polled.value?.data ?? []} />
    <${Loaded} polled=${polled}>${(page) => (page.data.length ? table(page) : none())}<//>
  `;
}
