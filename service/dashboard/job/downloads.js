// The job's files. A folder comes as one archive.
import { download } from "../lib/api.js";
import { bytes, counted } from "../lib/format.js";
import { useAction } from "../lib/polling.js";
import { html } from "../lib/ui.js";
import { Empty, Loaded, Trouble } from "../parts/basics.js";
import { useArtifacts } from "./artifacts.js";

const EXPORTS = ["model", "adapter", "gguf"];

/** Each checkpoint counts as a folder of its own. */
const topOf = ({ path }) => path.split("/", path.startsWith("checkpoints/") ? 2 : 1).join("/");

export function Downloads({ job }) {
  const action = useAction();
  const entry = (path, size, name) => html`
    <div class="entry">
      ${name}<span class="muted">${bytes(size)}</span>
      <button class=${EXPORTS.includes(path) ? "primary" : ""} aria-label="Download ${path}"
        onClick=${() => action.start(() => download(job.id, path))}>Download</button>
    </div>
  `;
  const file = ({ path, bytes: size }) => entry(path, size, html`<code>${path}</code>`);
  function folder(path, files) {
    const size = files.reduce((sum, each) => sum + each.bytes, 0);
    const name = html`
      <details>
        <summary><code>${path}/</code> <span class="muted">${counted(files.length, "file")}</span></summary>
        ${files.map(file)}
      </details>
    `;
    return entry(path, size, name);
  }
  function show(artifacts) {
    if (!artifacts.length) return html`<${Empty} title="No files">They appear once a worker takes the job.<//>`;
    const isFile = ([path, files]) => files[0].path === path;
    const rank = (top) => (EXPORTS.includes(top[0]) ? EXPORTS.indexOf(top[0]) : EXPORTS.length + isFile(top));
    const tops = [...Map.groupBy(artifacts, topOf)].sort((one, other) => rank(one) - rank(other));
    return html`
      <ul class="card downloads">
        ${tops.map((top) => html`<li key=${top[0]}>${isFile(top) ? file(top[1][0]) : folder(...top)}</li>`)}
      </ul>
      <small>A folder comes as a tar archive. From a terminal: <code>tuneyard download ${job.id}</code></small>
    `;
  }
  return html`<${Trouble} error=${action.error} /><${Loaded} polled=${useArtifacts(job)}>${show}<//>`;
}
