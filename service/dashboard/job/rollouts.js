// GRPO's sampled answers: one prompt's group at a time, the best first.
import { count, counted, number } from "../lib/format.js";
import { jobLink } from "../lib/jobs.js";
import { useRoute, withQuery } from "../lib/route.js";
import { rewardFormula, signed } from "../lib/scores.js";
import { html } from "../lib/ui.js";
import { Empty, Loaded, Notice } from "../parts/basics.js";
import { readRows, useArtifact } from "./artifacts.js";

const ROLLOUTS = "rollouts.jsonl";
const MOST_BYTES = 16_000_000;

const Text = ({ text }) => html`<p dir="auto">${text.trim() ? text : html`<span class="muted">Empty</span>`}</p>`;

function Answer({ rollout: { answer, reward, advantage, scores, error, tokens, finish_reason: reason }, masksCutOff }) {
  const isCutOff = reason === "length";
  const isLearned = advantage !== 0 && !(isCutOff && masksCutOff);
  const facts = [...Object.entries(scores).map(([name, score]) => `${name} ${number(score)}`), counted(tokens, "token")];
  return html`
    <li>
      <div>
        ${reward == null
          ? html`<span class="badge warning">Grader failed</span>`
          : html`
              <strong>Reward ${number(reward)}</strong>
              <span class="badge ${isLearned ? (advantage > 0 ? "good" : "error") : ""}">Advantage ${signed(Number(advantage.toPrecision(2)), number)}</span>
            `}
        ${isCutOff && html`<span class="badge warning">Cut off${masksCutOff && ", not trained on"}</span>`}
        <small>${facts.join(" · ")}</small>
        ${error && html`<small class="problem">${error}</small>`}
      </div>
      <${Text} text=${answer} />
    </li>
  `;
}

function Group({ group: { step, prompt, expected, answers }, spec }) {
  const rank = ({ reward }) => reward ?? -Number.MAX_VALUE;
  return html`
    <section class="card" aria-label="Step ${count(step)}">
      <div class="rollout-prompt">
        <div><small>Prompt at step ${count(step)}</small><${Text} text=${prompt} /></div>
        ${expected != null && html`<div><small>Expected</small><${Text} text=${expected} /></div>`}
      </div>
      ${answers.every(({ advantage }) => !advantage) && html`<${Notice}>No answer earned more than another, so this group has no signal.<//>`}
      <ol class="rollouts" aria-label="Answers">
        ${answers.toSorted((one, other) => rank(other) - rank(one)).map((each) => html`<${Answer} rollout=${each} masksCutOff=${spec.loss.mask_cut_off} />`)}
      </ol>
      <small>
        The reward is ${rewardFormula(spec)}${spec.loss.overlong_tokens > 0 && ", less a penalty on length"}. Answers with an advantage above 0 are
        ${" "}made likelier. A step shows a group with a signal if it has one, so see the curves for its mean reward.
      </small>
    </section>
  `;
}

/** The step is in the address. Without one, it follows the newest. */
function Groups({ job, groups }) {
  const wanted = useRoute().query.get("step");
  const chosen = groups.findIndex(({ step }) => String(step) === wanted);
  const place = chosen < 0 ? groups.length - 1 : chosen;
  const choose = (step) => location.replace(withQuery(`${jobLink(job.id)}/rollouts`, { step }));
  const turn = (label, group) => html`<button disabled=${!group} onClick=${() => choose(group.step)}>${label}</button>`;
  return html`
    <div class="toolbar">
      <select aria-label="Step" value=${chosen < 0 ? "" : wanted} onChange=${({ target }) => choose(target.value)}>
        <option value="">The latest step</option>
        ${groups.map(({ step }) => html`<option value=${step}>Step ${count(step)}</option>`)}
      </select>
      ${turn("Earlier", groups[place - 1])}${turn("Later", groups[place + 1])}
      <span class="muted">${count(place + 1)} of ${counted(groups.length, "group")}</span>
    </div>
    <${Group} key=${groups[place].step} group=${groups[place]} spec=${job.spec} />
  `;
}

export function Rollouts({ job }) {
  const show = ({ size, content }) => html`
    ${size > MOST_BYTES && html`<${Notice}>The file is too large to show whole. Download ${ROLLOUTS} for all its steps.<//>`}
    ${content?.length
      ? html`<${Groups} job=${job} groups=${content} />`
      : size <= MOST_BYTES && html`<${Empty} title="No rollouts">They begin with the first step.<//>`}
  `;
  return html`<${Loaded} polled=${useArtifact(job, ROLLOUTS, (size) => readRows(job.id, ROLLOUTS, size, MOST_BYTES))}>${show}<//>`;
}
