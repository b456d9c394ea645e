// A sweep: which member is best, and whether that could be chance.
import { getExactly, post, request } from "../lib/api.js";
import { count, counted, specValue } from "../lib/format.js";
import { hasEnded, jobLink } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { memberCounts, sweepPath, sweepTitle } from "../lib/sweeps.js";
import { html, useState, useTitle } from "../lib/ui.js";
import { Ago, Card, Loaded, Notice, Table } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { Status } from "../parts/status.js";
import { MOST_COMPARED } from "./compare.js";

const TITLES = new Map([["eval_preference_accuracy", "Preference accuracy"]]);

// With as many decimals in every row, so that they can be compared at a glance.
const figure = (value) => value.toFixed(4);

const span = (ends) => ends?.map(figure).join(" to ");

const memberLink = ({ id, status }) => (status === "deleted" ? id : html`<a href=${jobLink(id)}>${id}</a>`);

const valuesOf = (sweep, { values }) => sweep.varied.map((key) => html`<code>${specValue(values[key])}</code>`);

/** All rows share the scale from `low` to `high`. */
function Whisker({ entry: { value, interval }, low, high }) {
  const at = (point) => `${high > low ? (100 * (point - low)) / (high - low) : 50}%`;
  const [from, to] = interval ?? [value, value];
  return html`
    <span class="whisker" aria-hidden="true">
      <i style=${{ left: at(from), right: `calc(100% - ${at(to)})` }}></i><b style=${{ left: at(value) }}></b>
    </span>
  `;
}

function gap({ rank, within_noise: isWithin, gap_interval: ends, is_paired: isPaired }) {
  if (rank === 1) return html`<strong>Best</strong>`;
  if (isWithin == null) return "–";
  return html`${isWithin ? "Within the noise" : "Behind"}<small>${span(ends)}${isPaired && ", paired"}</small>`;
}

function Ranking({ sweep }) {
  const { metric, ranking } = sweep;
  const points = ranking.flatMap(({ value, interval }) => [value, ...(interval ?? [])]);
  const scale = { low: Math.min(...points), high: Math.max(...points) };
  const rows = ranking.map((entry) => [
    entry.rank,
    memberLink(entry),
    ...valuesOf(sweep, entry),
    html`<strong>${figure(entry.value)}</strong>${entry.count != null && html`<small>${counted(entry.count, "example")}</small>`}`,
    html`<${Whisker} entry=${entry} ...${scale} /><small>${span(entry.interval)}</small>`,
    gap(entry),
  ]);
  return html`
    <${Card} title="Ranking">
      <${Table} class="members" label="Ranked members" rows=${rows}
        columns=${["Rank", "Job", ...sweep.varied, TITLES.get(metric.name) ?? metric.name, "95% interval", "Gap to the best"]} />
      <small>Figures are the exported models', on the held-out examples. ${metric.is_score ? "Higher" : "Lower"} is better.</small>
    <//>
  `;
}

function Unranked({ sweep, members }) {
  const steps = ({ step, total_steps: total }) => (total == null ? "–" : `${count(step)} of ${count(total)}`);
  const rows = members.map((member) => [
    memberLink(member),
    ...valuesOf(sweep, member),
    html`<${Status} job=${member} />`,
    steps(member.progress),
    member.message && html`<small class="reason" title=${member.message}>${member.message}</small>`,
  ]);
  return html`
    <${Card} title=${sweep.ranking.length ? "Not ranked" : "Members"}>
      <${Table} class="members" label="Members without a rank" columns=${["Job", ...sweep.varied, "Status", "Steps", "Why"]} rows=${rows} />
    <//>
  `;
}

const Cancel = ({ sweep, onChange, onClose }) => html`
  <${Dialog} title="Cancel ${sweepTitle(sweep)}?" confirm="Cancel the sweep" isDangerous onClose=${onClose}
    onConfirm=${() => post(sweepPath(sweep.id, "/cancel")).then(onChange)}>
    <p>Members that have finished keep their results. The others stop, and each can be resumed.</p>
  <//>
`;

const Delete = ({ sweep, onClose }) => html`
  <${Dialog} title="Delete ${sweepTitle(sweep)}?" confirm="Delete the sweep" isDangerous onClose=${onClose}
    onConfirm=${() => request(sweepPath(sweep.id), { method: "DELETE" }).then(() => location.replace("#/sweeps"))}>
    <p>All its jobs go with it, and so does the best model. This cannot be undone.</p>
  <//>
`;

function Sweep({ sweep, onChange }) {
  useTitle(sweepTitle(sweep));
  const [asked, setAsked] = useState(null);
  // A dialog tells of its closing a little later, when the next may be open.
  const forget = () => setAsked((open) => (open === asked ? null : open));
  const others = sweep.jobs.filter(({ id }) => !sweep.ranking.some((entry) => entry.id === id));
  const compared = [...sweep.ranking, ...others].filter(({ status }) => status !== "deleted").map(({ id }) => id);
  const [kind, title] = { true: ["warning", "No clear winner"], false: ["good", "A clear lead"] }[sweep.within_noise] ?? [];
  return html`
    <div class="heading">
      <div>
        <div class="title"><h1>${sweepTitle(sweep)}</h1><${Status} job=${sweep} /></div>
        <p class="muted">
          ${[sweep.name && sweep.id, memberCounts(sweep), sweep.stop_early && "stops hopeless members"].filter(Boolean).join(" · ")}
          ${" · "}<${Ago} time=${sweep.created_at} />
        </p>
      </div>
      <div class="actions">
        ${compared.length > 1 &&
        html`<a class="button" href=${withQuery("#/compare", { job: compared.slice(0, MOST_COMPARED) })}>
          ${compared.length > MOST_COMPARED ? `Compare the first ${MOST_COMPARED}` : "Compare"}
        </a>`}
        <button onClick=${() => setAsked({ dialog: hasEnded(sweep) ? Delete : Cancel })}>${hasEnded(sweep) ? "Delete" : "Cancel"}</button>
      </div>
    </div>
    <${Notice} kind=${kind} title=${title}>${sweep.verdict}<//>
    ${sweep.ranking.length > 0 && html`<${Ranking} sweep=${sweep} />`}
    ${others.length > 0 && html`<${Unranked} sweep=${sweep} members=${others} />`}
    ${asked && html`<${asked.dialog} key=${asked} sweep=${sweep} onChange=${onChange} onClose=${forget} />`}
  `;
}

export function SweepPage({ id }) {
  const polled = usePolling(() => getExactly(sweepPath(id)), [id], 2);
  return html`<${Loaded} polled=${polled}>${(sweep) => html`<${Sweep} sweep=${sweep} onChange=${polled.refresh} />`}<//>`;
}
