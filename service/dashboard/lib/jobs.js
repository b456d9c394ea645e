// What follows from a job's record.

export const STATUSES = ["queued", "running", "paused", "succeeded", "failed", "cancelled"];

export const hasEnded = (job) => ["succeeded", "failed", "cancelled"].includes(job.status);

export const trains = (job) => job.spec.kind === "train";

const LOSS_NAMES = { gem: "GEM", dpo: "DPO", simpo: "SimPO", orpo: "ORPO", kto: "KTO", grpo: "GRPO" };
const FEEDBACK = new Map(Object.entries({ dpo: "pairs", simpo: "pairs", orpo: "pairs", kto: "labels" }));

/** The kind of preference data that its loss learns from, if any. The spec may be half typed. */
export const feedbackOf = (spec) => FEEDBACK.get(spec?.loss?.type);

export const hasRewards = (spec) => spec?.loss?.type === "grpo";

export const isPostTraining = (spec) => Boolean(feedbackOf(spec)) || hasRewards(spec);

/** What the better and the worse answers are called. */
export const sidesOf = (spec) => (feedbackOf(spec) === "labels" ? ["desirable", "undesirable"] : ["chosen", "rejected"]);

export const jobTitle = (job) => job.name ?? job.id;

export const jobLink = (id) => `#/jobs/${id}`;

export const modelName = ({ model }) => model.name ?? model;

/** Once there is an export they are the export's, which need not be the last step's. */
export const heldOutFigures = ({ summary, progress }) => (summary ? summary.exported_eval : progress) ?? {};

export const heldOutLoss = (job) => heldOutFigures(job).eval_loss;

export const preferenceAccuracy = (job) => heldOutFigures(job).eval_preference_accuracy;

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
    loss.type !== "cross_entropy" && (LOSS_NAMES[loss.type] ?? loss.type),
  ];
  return names.filter(Boolean).join(" + ") || "full";
}
