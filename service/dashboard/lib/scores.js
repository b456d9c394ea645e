// Graders' scores, as a job's summary has them.
import { number, percent } from "./format.js";

// The others, such as a judge, can have any range.
const SCORED_FROM_0_TO_1 = ["exact_match", "regex", "math", "json", "tool_call", "similarity"];

export const graderName = (grader) => grader?.name ?? grader?.type;

/** GRPO's rewards, and then those of the evaluation. The spec may be half typed. */
export const namedGraders = (spec) => [spec.loss?.rewards, spec.evaluation?.graders].filter(Array.isArray).flat();

/** `auto` calls each grader by its type. */
export const graderOf = (spec, name) => namedGraders(spec).find((each) => graderName(each) === name) ?? { type: name };

/** With GRPO, the score that is the held-out reward: a lone reward of weight 1, or else the weighted sum. */
export const rewardName = ({ loss: { rewards } }) =>
  rewards?.length === 1 && (rewards[0]?.weight ?? 1) === 1 ? graderName(rewards[0]) : "reward";

export const rewardFormula = ({ loss: { rewards } }) =>
  rewards.map((each) => (each.weight === 1 ? "" : `${each.weight} × `) + graderName(each)).join(" + ").replaceAll("+ -", "− ");

export const isShare = (spec, name) => SCORED_FROM_0_TO_1.includes(graderOf(spec, name).type);

export const scoreFormat = (spec, name) => (isShare(spec, name) ? percent : number);

/** Each has the summary's figures, its `name` and its `format`. JSON's order is lost for names such as "2". */
export function scoresOf({ spec, summary }) {
  const named = namedGraders(spec).map(graderName);
  return Object.entries(summary?.scores ?? {})
    .sort(([one], [other]) => named.indexOf(one) - named.indexOf(other))
    .map(([name, score]) => ({ ...score, name, format: scoreFormat(spec, name) }));
}

/** The one that comes first. While GRPO runs, it is the latest held-out reward. */
export function firstScore(job) {
  const { spec, summary, progress } = job;
  if (summary || progress.eval_reward == null) return scoresOf(job)[0];
  return { name: rewardName(spec), model: progress.eval_reward, format: scoreFormat(spec, rewardName(spec)) };
}

const Z_SQUARED = 1.959964 ** 2;

/** Wilson's at 95%, as the service has it. */
export function shareInterval(share, count) {
  const weight = Z_SQUARED / count;
  const margin = Math.sqrt(weight * Math.max(0, share * (1 - share)) + weight ** 2 / 4);
  const [low, high] = [-margin, margin].map((each) => (share + weight / 2 + each) / (1 + weight));
  return [share ? low : 0, share < 1 ? high : 1];
}

export const span = (interval, format) => interval.map(format).join(" to ");

/** A change of a share is in points, as a percentage would read as a ratio. */
export const signed = (change, format) =>
  `${change < 0 ? "−" : change > 0 ? "+" : ""}${format(Math.abs(change)).replace("%", "")}`;
