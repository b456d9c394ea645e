// A new job: from a preset, or from another job's spec.
import { useDraft } from "../form/draft.js";
import { Editor, asText, parsed, validate } from "../form/editor.js";
import { startOf, withPreset } from "../form/presets.js";
import { loadSchema, rowsOf, withoutDefaults } from "../form/schema.js";
import { get, getJob } from "../lib/api.js";
import { differences, parseExactly, valueAt, withValue } from "../lib/documents.js";
import { jobLink, jobTitle } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { useRoute } from "../lib/route.js";
import { html, useTitle } from "../lib/ui.js";
import { Loaded } from "../parts/basics.js";

function FromPreset({ schema, presets }) {
  const fresh = { preset: presets[0].name, text: asText(startOf(presets[0])), edits: "[]" };
  const [draft, setDraft, discard] = useDraft("new", fresh);
  const chosen = presets.find(({ name }) => name === draft.preset) ?? presets[0];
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
    <h1>New job</h1>
    <div class="presets" role="radiogroup" aria-label="Preset">${presets.map(card)}</div>
    ${!typed && html`<small>Mend the JSON to change the preset.</small>`}
    <${Editor} schema=${schema} draft="new" text=${draft.text} onChange=${(text) => setDraft({ ...draft, text })} onDiscard=${discard} />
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

// They name or limit the data that the job had.
const NOT_CARRIED = ["data.eval", "data.max_examples", "data.chat_template", "data.template_tokens"];

/** It reads and grades the new data as the job did its own. */
function evaluationOf(schema, job) {
  const start = { kind: "evaluate", model: job.spec.kind === "evaluate" ? job.spec.model : `job:${job.id}` };
  const short = withoutDefaults(schema, job.spec);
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
  const evaluates = useRoute().query.get("kind") === "evaluate";
  async function load() {
    const [schema, source] = await Promise.all([loadSchema(), from ? getJob(from) : get("dashboard/presets.json")]);
    if (!from) return html`<${FromPreset} schema=${schema} presets=${source} />`;
    if (evaluates) return html`<${Evaluation} schema=${schema} job=${source} />`;
    return html`<${FromJob} schema=${schema} job=${source} spec=${await shortened(schema, source.spec)} />`;
  }
  return html`<${Loaded} polled=${usePolling(load, [])}>${(page) => page}<//>`;
}
