// A job's page: where it stands, and a tab for each thing that it leaves.
import { Scores } from "../grading/scores.js";
import { AnswersTab, useGradingReport } from "../grading/tab.js";
import { Actions } from "../job/actions.js";
import { Attempts } from "../job/attempts.js";
import { Compression } from "../job/compression.js";
import { Data } from "../job/data.js";
import { Downloads } from "../job/downloads.js";
import { ExportResult } from "../job/export.js";
import { leadingFigures } from "../job/figures.js";
import { Aliases, Lineage, Tags } from "../job/lineage.js";
import { Log } from "../job/log.js";
import { Playground, canChat } from "../job/playground.js";
import { Rollouts } from "../job/rollouts.js";
import { Samples } from "../job/samples.js";
import { Spec } from "../job/spec.js";
import { getJob } from "../lib/api.js";
import { useEvents } from "../lib/events.js";
import { count, duration, number, words } from "../lib/format.js";
import { hasEnded, hasRewards, heldOutLoss, jobLink, jobTitle, methods, modelName, runSeconds, trains } from "../lib/jobs.js";
import { getLineage } from "../lib/lineage.js";
import { usePolling } from "../lib/polling.js";
import { scoresOf } from "../lib/scores.js";
import { html, useState, useTitle } from "../lib/ui.js";
import { Ago, Boundary, Figures, Loaded, Notice } from "../parts/basics.js";
import { Curves } from "../parts/curves.js";
import { Progress, Status } from "../parts/status.js";

const TABS = {
  answers: AnswersTab,
  curves: ({ job }) => html`<${Curves} jobs=${[job]} />`,
  rollouts: Rollouts,
  log: Log,
  samples: Samples,
  playground: Playground,
  data: Data,
  compression: Compression,
  attempts: Attempts,
  spec: Spec,
  downloads: Downloads,
};

function tabsOf(job) {
  const isEvaluation = job.spec.kind === "evaluate";
  const has = {
    answers: scoresOf(job).length > 0,
    curves: trains(job),
    rollouts: hasRewards(job.spec),
    samples: trains(job),
    playground: canChat(job),
    data: trains(job) || isEvaluation,
    compression: Boolean(job.spec.compression),
  };
  return Object.keys(TABS).filter((name) => has[name] ?? true);
}

function Standing({ job, report }) {
  const { progress, summary } = job;
  const { nodes, gpus_per_node: perNode } = job.spec.resources;
  const ofTraining = [
    ...leadingFigures(job),
    summary ? ["Exported step", count(summary.exported_step)] : ["Checkpoint", count(job.checkpoint_step)],
    !hasRewards(job.spec) && ["Last training loss", number(progress.loss)],
    ["Tokens a second", count(progress.tokens_per_second)],
  ];
  const figures = [
    ...(trains(job) ? ofTraining : [summary?.exported_eval && ["Held-out cross-entropy", number(heldOutLoss(job))]]),
    ["Run time", duration(runSeconds(job))],
    nodes * perNode > 1 && ["GPU time", duration(job.gpu_seconds)],
  ];
  return html`
    ${job.error && html`<${Notice} kind="error" title=${words(job.error.code)}>${job.error.message}<//>`}
    ${job.warnings.map(({ code, message }) => html`<${Notice} kind="warning" title=${words(code)}>${message}<//>`)}
    ${job.cancel_reason && html`<${Notice}>${job.cancel_reason.message}<//>`}
    ${job.waiting && html`<${Notice} kind="warning" title="Why it waits">${job.waiting.message}<//>`}
    ${job.reduced_resources &&
    html`<${Notice}>It ran out of memory, and now has <a href="${jobLink(job.id)}/spec">other resources</a>.<//>`}
    ${summary?.stopped_early && html`<${Notice}>It stopped early, as its held-out results no longer improved.<//>`}
    ${job.spec.kind === "export" && job.status === "succeeded" && html`<${ExportResult} job=${job} />`}
    ${summary && html`<${Scores} job=${job} report=${report} />`}
    ${job.attempt > 0 || job.phase === "preparing"
      ? html`<div class="card standing"><${Progress} job=${job} /><${Figures} values=${figures} /></div>`
      : null}
  `;
}

function Job({ job, tab, refresh }) {
  useTitle(`${jobTitle(job)} (${job.status})`);
  const events = useEvents(job.id, hasEnded(job), refresh);
  const grading = useGradingReport(job);
  const lineage = usePolling(() => getLineage(job.id), [], 10);
  const tabs = tabsOf(job);
  // Curves that are being watched stay when the job finishes.
  const [opening] = useState(trains(job) && tabs[0]);
  const shown = [tab, opening].find((name) => tabs.includes(name)) ?? tabs[0];
  const facts = [modelName(job.spec), methods(job.spec), job.project !== "default" && job.project, job.worker];
  const link = (name) =>
    html`<a href="${jobLink(job.id)}/${name}" aria-current=${name === shown ? "page" : null}>${words(name)}</a>`;
  return html`
    <div class="heading">
      <div>
        <div class="title">
          <h1>${jobTitle(job)}</h1><span role="status"><${Status} job=${job} /></span>
          <${Aliases} names=${lineage.value?.aliases ?? []} project=${job.project} /><${Tags} job=${job} />
        </div>
        <small>
          <code>${job.id}</code> · ${facts.filter(Boolean).join(" · ")} · <${Ago} time=${job.created_at} />
          ${job.sweep && html` · <a href="#/sweeps/${job.sweep}">Part of a sweep</a>`}
        </small>
      </div>
      <${Actions} job=${job} onChange=${() => [refresh(), lineage.refresh()]} />
    </div>
    <${Standing} job=${job} report=${grading.value?.content} />
    <${Lineage} job=${job} lineage=${lineage.value} />
    <nav class="tabs" aria-label="This job">${tabs.map(link)}</nav>
    <${Boundary} key=${shown}><${TABS[shown]} job=${job} events=${events} grading=${grading} /><//>
  `;
}

export function JobPage({ id, tab }) {
  const polled = usePolling(() => getJob(id), [], 2);
  return html`<${Loaded} polled=${polled}>${(job) => html`<${Job} job=${job} tab=${tab} refresh=${polled.refresh} />`}<//>`;
}
