// The graded answers: reading them, and choosing among them.
import { jobPath, request } from "../lib/api.js";

export const PREDICTIONS = "predictions.jsonl";
// A browser's tab can hold no more.
export const MOST_BYTES = 150_000_000;

/** As it arrives, so that the page stays responsive. A line that the limit cuts is left out. */
export async function readPredictions(id) {
  const response = await request(jobPath(id, `/artifacts/${PREDICTIONS}`), { headers: { Range: `bytes=0-${MOST_BYTES - 1}` } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const rows = [];
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) rows.push(JSON.parse(line));
  }
  return rows;
}

/** A grader's name can be one that every object has, such as "constructor". */
export const own = (values, name) => (values && Object.hasOwn(values, name) ? values[name] : undefined);

/** What a grader's scores must reach to count as right. Null if they are only ever 0 or 1. */
export function usualPassMark(rows, name, { type, range }) {
  const scores = rows.flatMap((row) => [own(row.scores, name), own(row.base_scores, name)]).filter((score) => score != null);
  if (scores.every((score) => score === 0 || score === 1)) return null;
  if (["json", "tool_call"].includes(type)) return 1;
  if (type === "similarity") return 0.5;
  const [least, most] = range ?? [Math.min, Math.max].map((pick) => scores.reduce((one, other) => pick(one, other)));
  return Number(((least + most) / 2).toPrecision(3));
}

/** "right", "wrong", "failed" where the grader did, or undefined where there is no answer. */
export function outcome(score, passMark) {
  if (score === undefined) return undefined;
  return score === null ? "failed" : score >= passMark ? "right" : "wrong";
}

/** Each has its label, and a test of the tuned model's outcome and the base's. */
export const VIEWS = {
  all: ["All", () => true],
  wrong: ["Wrong", (tuned) => tuned === "wrong"],
  right: ["Right", (tuned) => tuned === "right"],
  fixed: ["Fixed by tuning", (tuned, base) => tuned === "right" && base === "wrong"],
  broken: ["Broken by tuning", (tuned, base) => tuned === "wrong" && base === "right"],
  failed: ["Grader failed", (tuned, base) => tuned === "failed" || base === "failed"],
};

export function byView(rows, name, passMark) {
  const judged = (test) => (row) => test(outcome(own(row.scores, name), passMark), outcome(own(row.base_scores, name), passMark));
  return Object.fromEntries(Object.entries(VIEWS).map(([view, [, test]]) => [view, rows.filter(judged(test))]));
}

export function withText(rows, text) {
  const wanted = text.trim().toLowerCase();
  const holds = (row) => [row.prompt, row.expected, row.answer, row.base_answer].some((each) => each?.toLowerCase().includes(wanted));
  return wanted ? rows.filter(holds) : rows;
}

/** The rows that the confusion matrix counts in a row, or with `answered` in one cell. Both are places among `classes`. */
export function inClass(rows, name, classes, expected, answered) {
  const places = new Map(classes.map(({ label }, place) => [label, place]));
  const placeOf = (label) => places.get(label) ?? classes.length;
  return rows.filter((row) => {
    const labels = own(row.labels, name);
    return labels && placeOf(labels[0]) === expected && (answered === null || placeOf(labels[1]) === answered);
  });
}

export function asTable(rows, names, hasBase) {
  const ofModel = (prefix) => (row) => [
    row[`${prefix}answer`],
    ...names.flatMap((name) => [own(row[`${prefix}scores`], name), own(row[`${prefix}errors`], name)]),
  ];
  const prefixes = hasBase ? ["", "base_"] : [""];
  const titles = (prefix) => [`${prefix}answer`, ...names.flatMap((name) => [`${prefix}score_${name}`, `${prefix}error_${name}`])];
  const cells = (row) => [row.source, row.line, row.prompt, row.expected, row.finish_reason, ...prefixes.flatMap((prefix) => ofModel(prefix)(row))];
  const header = ["source", "line", "prompt", "expected", "finish_reason", ...prefixes.flatMap(titles)];
  return [header, ...rows.map((row) => cells(row).map((cell) => cell ?? ""))];
}
