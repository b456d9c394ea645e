// What a job's page leads with: the base model against the tuned one.
import { useArtifact } from "../job/artifacts.js";
import { count, counted, number, percent } from "../lib/format.js";
import { feedbackOf, hasRewards, sidesOf, trains } from "../lib/jobs.js";
import { rewardFormula, rewardName, scoresOf, shareInterval, signed, span } from "../lib/scores.js";
import { html } from "../lib/ui.js";
import { Card } from "../parts/basics.js";

const hasBase = (score) => score.base != null || score.base_failed > 0;

/** Only a share has a scale to draw it on. */
function Bar({ value, interval }) {
  const width = (share) => `${100 * share}%`;
  return html`
    <div class="bar" aria-hidden="true">
      <i style=${{ width: width(value ?? 0) }}></i>
      ${interval && html`<b style=${{ left: width(interval[0]), width: width(interval[1] - interval[0]) }}></b>`}
    </div>
  `;
}

function Side({ title, value, interval, graded, failed, format, noun = "example", class: kind }) {
  const notes = [interval && span(interval, format), graded != null && counted(graded, noun)];
  return html`
    <div class=${kind}>
      <dt>${title}</dt>
      <dd>
        <strong>${format(value)}</strong>
        ${format === percent && html`<${Bar} value=${value} interval=${interval} />`}
        <small>${notes.filter(Boolean).join(" · ")}</small>
        ${failed > 0 && html`<small class="problem">The grader failed on ${count(failed)} more.</small>`}
      </dd>
    </div>
  `;
}

function verdict(interval, rival) {
  if (!interval) return ["", "Too few examples to tell"];
  if (interval[0] > 0) return ["good", `Better than ${rival}`];
  return interval[1] < 0 ? ["error", `Worse than ${rival}`] : ["warning", "Within the noise"];
}

function Gain({ score: { model, base, gain_interval: interval, format }, rival = "the base" }) {
  const [tone, text] = verdict(interval, rival);
  const shown = (change) => signed(change, format);
  return html`
    <div>
      <dt>Change</dt>
      <dd>
        <strong>${shown(model - base)}${format === percent && " points"}</strong>
        <span class="badge ${tone}">${text}</span>
        ${interval && html`<small>${span(interval, shown)}</small>`}
      </dd>
    </div>
  `;
}

const Score = ({ score, note, isTrained }) => html`
  <section class="score" aria-label=${score.name}>
    <h3><code>${score.name}</code>${note && html`<small>${note}</small>`}</h3>
    <dl>
      ${hasBase(score) &&
      html`<${Side} class="base" title="Base" format=${score.format} value=${score.base} interval=${score.base_interval}
        graded=${score.base_count} failed=${score.base_failed} />`}
      <${Side} title=${isTrained ? "Tuned" : "Score"} format=${score.format} value=${score.model} interval=${score.interval}
        graded=${score.count} failed=${score.failed} />
      ${score.base != null && score.model != null && html`<${Gain} score=${score} />`}
    </dl>
  </section>
`;

/**
 * What a preference accuracy has to beat. DPO and KTO start with every answer tied, and a model that takes all of KTO's
 * rows for one label is right on that label's share.
 */
function rivalOf({ spec, summary }, held, total) {
  if (spec.loss.type === "dpo") return { title: "Chance", rival: "chance", value: 0.5 };
  if (spec.loss.type === "kto") {
    return held && { title: "Guessing one label", rival: "guessing", value: Math.max(held.desirable, held.undesirable) / total };
  }
  const value = summary.initial_eval?.eval_preference_accuracy;
  return value != null && { title: "Base", rival: "the base", value, interval: total && shareInterval(value, total) };
}

function PreferenceAccuracy({ job }) {
  const held = useArtifact(job, "data_report.json").value?.content?.eval?.preferences;
  const total = held && (held.pairs ?? held.desirable + held.undesirable);
  const model = job.summary.exported_eval.eval_preference_accuracy;
  const interval = total && shareInterval(model, total);
  const base = rivalOf(job, held, total);
  function gain() {
    // Newcombe's, from each one's own interval. It is wider than pairing would make it.
    const [low, high] = base.interval ?? [base.value, base.value];
    const [below, above] = [Math.hypot(model - interval[0], high - base.value), Math.hypot(interval[1] - model, base.value - low)];
    return { model, base: base.value, format: percent, gain_interval: [model - base.value - below, model - base.value + above] };
  }
  const isPairs = feedbackOf(job.spec) === "pairs";
  const meaning = isPairs ? "How often the chosen answer wins." : "How often its reward agrees with the label.";
  return html`
    <section class="score" aria-label="Preference accuracy">
      <h3>Preference accuracy<small>${meaning}</small></h3>
      <dl>
        ${base && html`<${Side} class="base" title=${base.title} format=${percent} value=${base.value} interval=${base.interval} />`}
        <${Side} title="Tuned" format=${percent} value=${model} interval=${interval} graded=${total} noun="held-out ${isPairs ? "pair" : "row"}" />
        ${base && interval && html`<${Gain} score=${gain()} rival=${base.rival} />`}
      </dl>
    </section>
  `;
}

function howToGetScores(spec) {
  const { data } = spec;
  const graders = html`<code>${hasRewards(spec) ? "loss.rewards" : "evaluation.graders"}</code>`;
  return data.eval == null && !data.eval_fraction
    ? html`Nothing was held out, so nothing says how good the model is. Set <code>data.eval</code> or${" "}
        <code>data.eval_fraction</code>, and ${graders} score its answers.`
    : html`No answers were graded. To score them, name ${graders}: <code>auto</code> chooses none for free text.`;
}

const Loss = ({ before, after, isTrained, title = "Held-out loss", note = "Cross-entropy. Lower is better." }) => html`
  <section class="score" aria-label=${title}>
    <h3>${title}<small>${note}</small></h3>
    <dl>
      ${isTrained && before && html`<${Side} title="Before training" format=${number} value=${before.eval_loss} />`}
      <${Side} title=${isTrained ? "Tuned" : "Loss"} format=${number} value=${after.eval_loss} />
      ${isTrained && before && html`<${Side} title="Change" format=${(change) => signed(change, number)} value=${after.eval_loss - before.eval_loss} />`}
    </dl>
  </section>
`;

/** `report` is the grading report, which comes a little later than the job. */
export function Scores({ job, report }) {
  const scores = scoresOf(job);
  const { initial_eval: before, exported_eval: after } = job.summary;
  const isTrained = trains(job);
  if (!scores.length && !after) return html`<p class="muted">${howToGetScores(job.spec)}</p>`;
  const title = isTrained ? "Base against tuned" : "Scores";
  const preferences = after?.eval_preference_accuracy != null && html`<${PreferenceAccuracy} job=${job} />`;
  if (preferences && !scores.length) {
    const note = `Of the ${sidesOf(job.spec)[0]} answers. It may rise a little.`;
    return html`
      <${Card} title=${title}>
        ${preferences}<${Loss} before=${before} after=${after} title="Cross-entropy" note=${note} isTrained />
        <small>Figures are the exported model's. Ranges are 95% confidence intervals.</small>
      <//>
    `;
  }
  if (!scores.length) {
    return html`
      <${Card} title=${title}>
        <${Loss} before=${before} after=${after} isTrained=${isTrained} />
        <small>${howToGetScores(job.spec)}</small>
      <//>
    `;
  }
  const isSum = ({ name }) => hasRewards(job.spec) && name === rewardName(job.spec) && name !== rewardFormula(job.spec);
  const cutOff = [
    report?.cut_off > 0 && `${count(report.cut_off)} of the ${isTrained ? "tuned " : ""}model's answers`,
    report?.base_cut_off > 0 && `${count(report.base_cut_off)} of the base's answers`,
  ].filter(Boolean);
  return html`
    <${Card} title=${title}>
      ${scores.map((score) => html`<${Score} key=${score.name} score=${score} note=${isSum(score) && rewardFormula(job.spec)} isTrained=${isTrained} />`)}
      ${preferences}
      <small>
        ${report && `Graded on ${count(report.graded)} of ${counted(report.held_out, "held-out example")}. `}
        Ranges are 95% confidence intervals.
        ${cutOff.length > 0 &&
        html` Cut off at ${counted(report.max_answer_tokens, "token")} (<code>evaluation.max_answer_tokens</code>): ${cutOff.join(", and ")}.`}
      </small>
    <//>
  `;
}
