// How the answers to each prompt change over a run.
import { count } from "../lib/format.js";
import { html, useState } from "../lib/ui.js";
import { Empty, Loaded, Notice } from "../parts/basics.js";
import { readRows, useArtifact } from "./artifacts.js";

const SAMPLES = "samples.jsonl";
const MOST_BYTES = 4_000_000;
const SIDE_BY_SIDE = 3;

function Answer({ step, sample }) {
  return html`
    <div class="answer">
      <small>${step ? `Step ${count(step)}` : "Before training"}${sample?.finish_reason === "length" && " · cut off"}</small>
      <p dir="auto">${sample ? sample.response : "–"}</p>
    </div>
  `;
}

function Comparison({ samples }) {
  const [chosen, setChosen] = useState([]);
  const steps = [...new Set(samples.map((sample) => sample.step))];
  const columns = Math.min(SIDE_BY_SIDE, steps.length);
  const spread = (column) => steps[Math.round((column * (steps.length - 1)) / Math.max(1, columns - 1))];
  const shown = Array.from({ length: columns }, (_, column) => steps.find((step) => step === chosen[column]) ?? spread(column));
  const choose = (column) => (event) => setChosen(Object.assign([...chosen], { [column]: Number(event.target.value) }));
  return html`
    <div class="toolbar">
      Show steps
      ${shown.map(
        (step, column) => html`
          <select aria-label="Step of column ${column + 1}" value=${step} onChange=${choose(column)}>
            ${steps.map((each) => html`<option value=${each}>${count(each)}</option>`)}
          </select>
        `,
      )}
      <span class="muted">of ${count(steps.length)} sampled</span>
    </div>
    ${[...Map.groupBy(samples, (sample) => sample.prompt)].map(
      ([prompt, answers]) => html`
        <section class="card sample" key=${prompt}>
          <h2 dir="auto">${prompt}</h2>
          <div class="answers">
            ${shown.map((step) => html`<${Answer} step=${step} sample=${answers.find((each) => each.step === step)} />`)}
          </div>
        </section>
      `,
    )}
  `;
}

export function Samples({ job }) {
  const why = job.spec.evaluation.prompts.length
    ? "The prompts are answered at each evaluation."
    : html`To see how a model's answers change, list some under <code>evaluation.prompts</code>.`;
  const show = ({ size, content }) => html`
    ${size > MOST_BYTES && html`<${Notice}>These are the first and the last. Download ${SAMPLES} for all.<//>`}
    ${content?.length ? html`<${Comparison} samples=${content} />` : html`<${Empty} title="No samples">${why}<//>`}
  `;
  return html`<${Loaded} polled=${useArtifact(job, SAMPLES, (size) => readRows(job.id, SAMPLES, size, MOST_BYTES))}>${show}<//>`;
}
