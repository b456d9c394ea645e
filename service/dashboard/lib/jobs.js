// What follows from a job's record.

export const STATUSES = ["queued", "running", "paused", "succeeded", "failed", "cancelled"];

export const hasEnded = (job) => ["succeeded", "failed", "cancelled"].includes(job.status);

export const trains = (job) => job.spec.kind === "train";

export const jobTitle = (job) => job.name ?? job.id;

export const jobLink = (id) => `#/jobs/${id}`;

export const modelName = ({ model }) => model.name ?? model;

/** Once there is an export it is the export's, which need not be the last step's. */
export const heldOutLoss = ({ summary, progress }) => (summary ? summary.exported_eval?.eval_loss : progress.eval_loss);

export const exportsEarlierStep = ({ summary }) => summary != null && summary.exported_step !== summary.steps;

export const runSeconds = (job) => job.earlier_running_seconds + job.running_seconds;

export const secondsLeft = ({ status, progress }) =>
  status === "running" && progress.step < progress.total_steps ? progress.seconds_left : null;

export function methods({ kind, loss, adapter, compression, to }) {
  if (kind === "export") return `export to ${to.quantization ?? to.type}`;
  if (kind !== "train") return kind;
  const names = [
    compression && (compression.format ?? compression.type.replaceAll("_", " ")),
    adapter && (adapter.base_bits ? "QLoRA" : "LoRA"),
    loss.type !== "cross_entropy" && (loss.type === "gem" ? "GEM" : loss.type),
  ];
  return names.filter(Boolean).join(" + ") || "full";
}
