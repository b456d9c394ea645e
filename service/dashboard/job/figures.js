// The figures that say how a training job is doing, which depend on its loss.
import { number, percent } from "../lib/format.js";
import { feedbackOf, hasRewards, heldOutLoss, preferenceAccuracy } from "../lib/jobs.js";
import { firstScore } from "../lib/scores.js";

/** For `Figures`. */
export function leadingFigures(job) {
  const { spec, summary, progress } = job;
  const heldOut = (name) => `Held-out ${name}${summary ? " of the export" : ""}`;
  if (feedbackOf(spec)) {
    return [
      [heldOut("preference accuracy"), percent(preferenceAccuracy(job))],
      summary?.exported_eval && ["Its margin", number(summary.exported_eval.eval_margin)],
    ];
  }
  if (!hasRewards(spec)) return [[heldOut("cross-entropy"), number(heldOutLoss(job))]];
  const score = firstScore(job);
  const format = score?.format ?? number;
  return [[heldOut("reward"), format(score?.model)], ["Last training reward", format(progress.reward)]];
}
