// Graders' scores, as a job's summary has them.
import { number, percent } from "./format.js";

// The others, such as a judge, can have any range.
const SCORED_FROM_0_TO_1 = ["exact_match", "regex", "math", "json", "tool_call", "similarity"];

/** `auto` calls each grader by its type. */
export const graderOf = ({ evaluation: { graders } }, name) =>
  (Array.isArray(graders) && graders.find((each) => (each.name ?? each.type) === name)) || { type: name };

export const isShare = (spec, name) => SCORED_FROM_0_TO_1.includes(graderOf(spec, name).type);

export const scoreFormat = (spec, name) => (isShare(spec, name) ? percent : number);

/** Each has the summary's figures, its `name` and its `format`. JSON's order is lost for names such as "2". */
export function scoresOf({ spec, summary }) {
  const named = Array.isArray(spec.evaluation?.graders) ? spec.evaluation.graders.map((each) => each.name ?? each.type) : [];
  return Object.entries(summary?.scores ?? {})
    .sort(([one], [other]) => named.indexOf(one) - named.indexOf(other))
    .map(([name, score]) => ({ ...score, name, format: scoreFormat(spec, name) }));
}

export const span = (interval, format) => interval.map(format).join(" to ");

/** A change of a share is in points, as a percentage would read as a ratio. */
export const signed = (change, format) =>
  `${change < 0 ? "−" : change > 0 ? "+" : ""}${format(Math.abs(change)).replace("%", "")}`;
