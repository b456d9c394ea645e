// Several jobs side by side.
import { getJob } from "../lib/api.js";
import { differences, isSame } from "../lib/documents.js";
import { count, duration, number, percent } from "../lib/format.js";
import { hasRewards, heldOutLoss, isPostTraining, jobLink, jobTitle, preferenceAccuracy, runSeconds, trains } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { firstScore, scoresOf, span } from "../lib/scores.js";
import { html, useTitle } from "../lib/ui.js";
import { Card, Differences, Empty, Loaded, Notice, Table } from "../parts/basics.js";
import { Curves, seriesColour } from "../parts/curves.js";
import { Status } from "../parts/status.js";

// As many as there are colours for.
export const MOST_COMPARED = 8;

// A column is left out if no job has its figure.
const RESULTS = {
  "Held-out preference accuracy": (job) => (preferenceAccuracy(job) == null ? "–" : html`<strong>${percent(preferenceAccuracy(job))}</strong>`),
  "Held-out margin": (job) => number(job.summary?.exported_eval?.eval_margin),
  "Held-out cross-entropy": (job) => number(heldOutLoss(job)),
  "Held-out token accuracy": (job) => percent(isPostTraining(job.spec) ? null : job.summary?.exported_eval?.eval_accuracy),
  "Exported step": (job) => count(trains(job) ? job.summary?.exported_step : null),
  Steps: (job) => count(trains(job) ? job.progress.step : null),
  "Last training loss": (job) => number(hasRewards(job.spec) ? null : job.progress.loss),
  "Last training reward": (job) => number(job.progress.reward),
  "Run time": (job) => duration(runSeconds(job)),
};

/** A column for each grader that comes first in any of the jobs. */
function scoreColumns(jobs) {
  const show = (name) => (job) => {
    const score = [...scoresOf(job), firstScore(job)].find((each) => each?.name === name);
    if (!score) return "–";
    return html`<strong>${score.format(score.model)}</strong>${score.interval && html`<small>${span(score.interval, score.format)}</small>`}`;
  };
  const names = new Set(jobs.flatMap((job) => firstScore(job)?.name ?? []));
  return [...names].map((name) => [`Score: ${name}`, show(name)]);
}

function Comparison({ jobs }) {
  const isShared = (job) => jobs.some((other) => other !== job && other.name === job.name);
  const labels = jobs.map((job) => (job.name && isShared(job) ? `${job.name} (${job.id.slice(4, 10)})` : jobTitle(job)));
  const columns = () =>
    jobs.map((job, index) => {
      const swatch = html`<i class="swatch" style=${{ background: `var(--${seriesColour(index)})` }}></i>`;
      return html`<a href=${jobLink(job.id)}>${swatch}${labels[index]}</a>`;
    });
  const known = Object.entries(RESULTS).filter(([, show]) => jobs.some((job) => show(job) !== "–"));
  const figures = [["Status", (job) => html`<${Status} job=${job} />`], ...scoreColumns(jobs), ...known];
  const rewards = jobs.filter((job) => hasRewards(job.spec)).map((job) => job.spec.loss.rewards);
  const results = columns().map((title, index) => [title, ...figures.map(([, show]) => show(jobs[index]))]);
  const found = differences(jobs.map((job) => ({ ...job.spec, name: null })));
  return html`
    <${Card} title="Results">
      <${Table} class="results" label="Results by job" columns=${["Job", ...figures.map(([title]) => title)]} rows=${results} />
      <small>Held-out figures are those of the exported model, or the latest while there is none.</small>
      ${rewards.some((each) => !isSame(each, rewards[0])) &&
      html`<${Notice} kind="warning">These jobs' rewards differ, so a higher one need not be a better model.<//>`}
    <//>
    <div class="compared">
      <${Card} title="Keys that differ">
        ${found.length
          ? html`<${Differences} label="Keys by job" columns=${columns()} found=${found} />`
          : html`<p class="muted">None, other than the name.</p>`}
      <//>
    </div>
    <${Curves} key=${jobs.map((job) => job.id).join()} jobs=${jobs} labels=${labels} />
  `;
}

export function ComparePage({ ids }) {
  useTitle("Compare");
  const wanted = [...new Set(ids)];
  const find = (id) => getJob(id).catch((error) => (error.status === 404 ? null : Promise.reject(error)));

  function show(found) {
    const jobs = found.filter(Boolean);
    const leftOut = wanted.filter((id) => !jobs.some((job) => job.id === id));
    return html`
      ${leftOut.length > 0 &&
      html`<${Notice} kind="warning" title="Left out">
        ${leftOut.join(", ")}: deleted, of another project, or past the first ${MOST_COMPARED}.
      <//>`}
      ${jobs.length
        ? html`<${Comparison} jobs=${jobs} />`
        : html`<${Empty} title="Nothing to compare">Tick some in the <a href="#/jobs">list of jobs</a>.<//>`}
    `;
  }
  const polled = usePolling(() => Promise.all(wanted.slice(0, MOST_COMPARED).map(find)), [], 2);
  return html`<h1>Compare</h1><${Loaded} polled=${polled}>${show}<//>`;
}
