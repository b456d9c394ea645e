// The tab of graded answers. Its filters are in the address, so that a view can be shared.
import { useArtifact } from "../job/artifacts.js";
import { get, jobPath } from "../lib/api.js";
import { jobLink } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { useRoute, withQuery } from "../lib/route.js";
import { scoresOf } from "../lib/scores.js";
import { html, useRef } from "../lib/ui.js";
import { Loaded, Switch } from "../parts/basics.js";
import { Answers } from "./answers.js";
import { JsonFields, Labels } from "./classes.js";
import { PREDICTIONS, readPredictions } from "./predictions.js";

/** Its `content` is null until the job has scores. */
export function useGradingReport(job) {
  const isGraded = scoresOf(job).length > 0;
  const load = async () => ({ content: isGraded ? await get(jobPath(job.id, "/artifacts/grading_report.json")) : null });
  return usePolling(load, [isGraded]);
}

function filtersOf(query) {
  const numeric = (name) => (query.get(name) && Number.isFinite(Number(query.get(name))) ? Number(query.get(name)) : null);
  const [expected, answered, mark, page] = ["expected", "answered", "mark", "page"].map(numeric);
  return { show: query.get("show"), text: query.get("text") ?? "", expected, answered, mark, page };
}

function Graded({ job, report }) {
  const { query } = useRoute();
  const predictions = useArtifact(job, PREDICTIONS, () => readPredictions(job.id));
  const list = useRef();
  const names = scoresOf(job).map((score) => score.name);
  const name = names.includes(query.get("grader")) ? query.get("grader") : names[0];
  const { labels, fields } = report.graders[name];

  function change(changes, scrolls) {
    location.replace(withQuery(`${jobLink(job.id)}/answers`, { ...Object.fromEntries(query), page: null, ...changes }));
    if (scrolls) list.current.scrollIntoView();
  }
  const pick = (expected, answered) => change({ expected, answered, show: null, text: null }, true);
  const chooseGrader = (grader) => change({ grader, expected: null, answered: null, mark: null });
  const answers = ({ size, content }) =>
    html`<${Answers} job=${job} report=${report} name=${name} rows=${content ?? []} size=${size} filters=${filtersOf(query)} onChange=${change} />`;
  return html`
    ${names.length > 1 && html`<${Switch} label="Grader" options=${names.map((each) => [each, each])} value=${name} onChange=${chooseGrader} />`}
    ${labels && html`<${Labels} key=${name} labels=${labels} onPick=${pick} />`}
    ${Object.keys(fields ?? {}).length > 0 && html`<${JsonFields} fields=${fields} />`}
    <div class="stack answer-list" ref=${list}><${Loaded} polled=${predictions}>${answers}<//></div>
  `;
}

export function AnswersTab({ job, grading }) {
  const show = ({ content: report }) => report && html`<${Graded} job=${job} report=${report} />`;
  return html`<${Loaded} polled=${grading}>${show}<//>`;
}
