// A new job: from a preset, or from another job's spec.
import { useDraft } from "../form/draft.js";
import { Editor, asText, parsed, validate } from "../form/editor.js";
import { startOf, withPreset } from "../form/presets.js";
import { loadSchema, rowsOf, withoutDefaults } from "../form/schema.js";
import { get, getJob } from "../lib/api.js";
import { differences, parseExactly, valueAt, withValue } from "../lib/documents.js";
import { hasRewards, isPostTraining, jobLink, jobTitle } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { useRoute } from "../lib/route.js";
import { graderName, namedGraders } from "../lib/scores.js";
import { html, useTitle } from "../lib/ui.js";
import { Loaded } from "../parts/basics.js";

/** `name` is the draft's. Its children are its heading. */
function FromPreset({ schema, presets, name = "new", children }) {
  const fresh = { preset: presets[0].name, text: asText(startOf(presets[0])), edits: "[]" };
  const [draft, setDraft, discard] = useDraft(name, fresh);
  const chosen = presets.find((each) => each.name === draft.preset) ?? presets[0];
  const typed = parsed(draft.text);
  function choose(preset) {
    const { spec, edits } = withPreset(typed, chosen, preset, parseExactly(draft.edits));
    setDraft({ preset: preset.name, text: asText(spec), edits: JSON.stringify(edits) });
  }
  const card = (preset) => html`
    <label class="card preset">
      <input type="radio" name="preset" disabled=${!typed} checked=${preset === chosen} onChange=${() => choose(preset)} />
      <strong>${preset.name}</strong><small>${preset.summary}</small>
    </label>
  `;
  return html`
    ${children}
    <div class="presets" role="radiogroup" aria-label="Preset">${presets.map(card)}</div>
    ${!typed && html`<small>Mend the JSON to change the preset.</small>`}
    <${Editor} schema=${schema} draft=${name} text=${draft.text} onChange=${(text) => setDraft({ ...draft, text })} onDiscard=${discard} />
  `;
}

// How the model is prompted, and what it took to fit it.
const KEPT_IN_NEXT_STAGE = /^(data\.(system|template_options)|adapter\.(?!dropout).*|resources\.(pool|device|nodes|gpus_per_node))$/;

/** The presets for preferences and rewards, each starting from the job's model. */
function NextStage({ schema, job, presets }) {
  const short = withoutDefaults(schema, job.spec);
  const kept = rowsOf(schema, short).filter(({ path, field }) => KEPT_IN_NEXT_STAGE.test(field) && valueAt(short, path) !== undefined);
  function following({ name, spec }) {
    const adapter = job.spec.adapter && { adapter: { type: job.spec.adapter.type } };
    const start = { ...spec, name: job.name ? `${job.name}-${name}` : name, model: `job:${job.id}`, ...adapter };
    return kept.reduce((each, { path }) => withValue(each, path, valueAt(short, path)), start);
  }
  const offered = presets.filter(({ spec }) => isPostTraining(spec)).map((preset) => ({ ...preset, spec: following(preset) }));
  return html`
    <${FromPreset} schema=${schema} presets=${offered} name="next.${job.id}">
      <div>
        <h1>Tune on preferences or rewards</h1>
        <small>A new job that starts from the model of <a href=${jobLink(job.id)}>${jobTitle(job)}</a>.</small>
      </div>
    <//>
  `;
}

/** Some defaults depend on other keys, so the service is asked whether the short form means the same. */
async function shortened(schema, spec) {
  const short = withoutDefaults(schema, spec);
  const meant = (await validate(asText(short))).spec;
  if (!meant) return spec;
  return differences([meant, spec]).reduce((mended, { path }) => withValue(mended, path, valueAt(spec, path)), short);
}

function FromJob({ schema, job, spec }) {
  const [text, setText, discard] = useDraft(job.id, asText(spec));
  return html`
    <div>
      <h1>Run again with changes</h1>
      <small>A new job, from the spec of <a href=${jobLink(job.id)}>${jobTitle(job)}</a>.</small>
    </div>
    <${Editor} schema=${schema} draft=${job.id} text=${text} original=${job.spec} onChange=${setText} onDiscard=${discard} />
  `;
}

// They name or limit the data that the job had, or only a preference loss reads them.
const NOT_CARRIED = [
  ...["data.eval", "data.max_examples", "data.chat_template", "data.template_tokens"],
  ...["data.columns.chosen", "data.columns.rejected", "data.columns.label"],
];

/** It reads and grades the new data as the job did its own. */
function evaluationOf(schema, job) {
  const start = { kind: "evaluate", model: job.spec.kind === "evaluate" ? job.spec.model : `job:${job.id}` };
  let short = withoutDefaults(schema, job.spec);
  if (hasRewards(short)) {
    const graders = new Map(namedGraders(short).map(({ weight, ...grader }) => [graderName(grader), grader]));
    short = withValue(short, ["evaluation", "graders"], [...graders.values()]);
  }
  return rowsOf(schema, start)
    .filter(({ path, field }) => ["data", "evaluation"].includes(path[0]) && !NOT_CARRIED.includes(field))
    .filter(({ path }) => valueAt(short, path) !== undefined)
    .reduce((spec, { path }) => withValue(spec, path, valueAt(short, path)), start);
}

function Evaluation({ schema, job }) {
  const draft = `evaluate.${job.id}`;
  const [text, setText, discard] = useDraft(draft, asText(evaluationOf(schema, job)));
  return html`
    <div>
      <h1>Evaluate on other data</h1>
      <small>A new job that scores the model of <a href=${jobLink(job.id)}>${jobTitle(job)}</a>, and trains nothing.</small>
    </div>
    <${Editor} schema=${schema} draft=${draft} text=${text} onChange=${setText} onDiscard=${discard} />
  `;
}

export function NewJobPage({ from }) {
  useTitle("New job");
  const kind = useRoute().query.get("kind");
  const loadPresets = () => get("dashboard/presets.json");
  async function load() {
    const [schema, source] = await Promise.all([loadSchema(), from ? getJob(from) : loadPresets()]);
    if (!from) return html`<${FromPreset} schema=${schema} presets=${source}><h1>New job</h1><//>`;
    if (kind === "next") return html`<${NextStage} schema=${schema} job=${source} presets=${await loadPresets()} />`;
    if (kind === "evaluate") return html`<${Evaluation} schema=${schema} job=${source} />`;
    return html`<${FromJob} schema=${schema} job=${source} spec=${await shortened(schema, source.spec)} />`;
  }
  return html`<${Loaded} polled=${usePolling(load, [])}>${(page) => page}<//>`;
}
