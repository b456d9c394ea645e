// Where a job stands.
import { count, duration, percent, words } from "../lib/format.js";
import { hasEnded, secondsLeft, trains } from "../lib/jobs.js";
import { html } from "../lib/ui.js";

export function Status({ job }) {
  const isActive = !hasEnded(job) && job.status !== "paused";
  const wish = isActive && ((job.cancel_requested && "cancelling") || (job.pause_requested && "pausing"));
  return html`<span class="badge ${job.status}">${words(wish || job.status)}</span>`;
}

export function Progress({ job }) {
  const { step, total_steps: total, phase_fraction: fraction } = job.progress;
  const left = secondsLeft(job);
  const isInPhase = !["waiting", "training", "done"].includes(job.phase);
  const notes = [
    isInPhase && words(job.phase) + (fraction ? ` ${percent(fraction)}` : ""),
    left != null && `${duration(left)} left`,
  ];
  if ((total == null || !trains(job)) && !isInPhase) return null;
  const share = total ? step / total : Number(job.status === "succeeded");
  return html`
    <div class="progress ${job.status}">
      <progress aria-label="Progress" value=${share}></progress>
      ${total != null && trains(job) && html`<span>${count(step)} of ${count(total)} steps</span>`}
      <span>${notes.filter(Boolean).join(" · ")}</span>
    </div>
  `;
}
