// Exporting a job's model, and what an export made.
import { Fields } from "../form/fields.js";
import { loadSchema, rowsOf } from "../form/schema.js";
import { download, post } from "../lib/api.js";
import { bytes, number } from "../lib/format.js";
import { jobLink, jobTitle } from "../lib/jobs.js";
import { useAction, usePolling } from "../lib/polling.js";
import { html, useMemo, useState } from "../lib/ui.js";
import { Card, Figures, Switch, Trouble } from "../parts/basics.js";
import { Dialog } from "../parts/dialog.js";
import { useArtifact } from "./artifacts.js";

const DESTINATIONS = [
  ["gguf", "GGUF, for llama.cpp and Ollama"],
  ["hub", "Hugging Face hub"],
];

export function Export({ job, onClose }) {
  const { value: schema } = usePolling(loadSchema, []);
  const name = `job:${job.id}`;
  const model = job.spec.model.trust_remote_code ? { name, trust_remote_code: true } : name;
  const startOf = (type) => ({ kind: "export", name: job.name, model, to: { type } });
  const [spec, setSpec] = useState(startOf("gguf"));
  const [problems, setProblems] = useState([]);
  const rows = schema ? rowsOf(schema, spec).filter(({ path }) => path[0] === "to" && path.length > 1) : [];
  // Trying again after a lost answer makes no second job.
  const idempotencyKey = useMemo(() => crypto.getRandomValues(new Uint32Array(4)).join("-"), [spec]);

  function edit(changed) {
    setSpec(changed);
    setProblems([]);
  }
  async function submit() {
    try {
      location.assign(jobLink((await post("jobs", JSON.stringify(spec), { "Idempotency-Key": idempotencyKey })).id));
    } catch (error) {
      setProblems(error.problems ?? []);
      throw error;
    }
  }
  return html`
    <${Dialog} title="Export ${jobTitle(job)}" confirm="Export" onConfirm=${submit} onClose=${onClose}>
      <${Switch} label="Export to" options=${DESTINATIONS} value=${spec.to.type} onChange=${(type) => edit(startOf(type))} />
      <${Fields} key=${spec.to.type} rows=${rows} usual=${rows.map((row) => row.field)} document=${spec}
        problems=${problems} onChange=${edit} />
      <small>It runs as a job of its own, and takes no GPU.</small>
    <//>
  `;
}

function Gguf({ job, report }) {
  const action = useAction();
  const fetching = (path) => () => action.start(() => download(job.id, path));
  const figures = [
    ["Quantization", report.quantization],
    ["Size", bytes(report.bytes)],
    ["Drift from the model, in nats", number(report.drift)],
    ["llama.cpp", report.llama_cpp],
  ];
  return html`
    <${Card} title="GGUF file">
      <div class="stack">
        <${Figures} values=${figures} />
        <p>Asked <q>${report.question}</q> in llama.cpp, it says <q>${report.answer}</q></p>
        <div class="actions">
          <button class="primary" onClick=${fetching(report.file)}>Download ${report.file.split("/").at(-1)}</button>
          <button onClick=${fetching("gguf/Modelfile")}>Download the Modelfile</button>
        </div>
        <${Trouble} error=${action.error} />
        <small>With both in one folder: <code>ollama create my-model</code></small>
      </div>
    <//>
  `;
}

const Hub = ({ report }) => html`
  <${Card} title="On the hub">
    <p>
      The ${report.private ? "private" : "public"} repository${" "}
      <a href=${/^https?:/.test(report.url) ? report.url : null} rel="noreferrer">${report.repo}</a>${" "}
      ${report.changed ? "now holds the model" : "held this model already"}, at commit${" "}
      <code>${report.commit.slice(0, 12)}</code>.
    </p>
  <//>
`;

export function ExportResult({ job }) {
  const { value, error } = useArtifact(job, "export.json");
  const report = value?.content;
  return html`<${Trouble} error=${error} />${report && html`<${report.type === "gguf" ? Gguf : Hub} job=${job} report=${report} />`}`;
}
