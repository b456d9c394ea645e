// The list of uploads.
import { get, request } from "../lib/api.js";
import { bytes } from "../lib/format.js";
import { filePath } from "../lib/lineage.js";
import { usePolling } from "../lib/polling.js";
import { withQuery } from "../lib/route.js";
import { html, useState, useTitle } from "../lib/ui.js";
import { Ago, Empty, Loaded, Table } from "../parts/basics.js";
import { DeleteDialog } from "../parts/deletion.js";

export function FilesPage({ query }) {
  useTitle("Files");
  // One for each page that was turned, as the service pages only forward.
  const cursors = query.getAll("cursor");
  const polled = usePolling(() => get("files", { cursor: cursors.at(-1) }), [String(query)], 10);
  const projects = usePolling(() => get("projects"), []).value?.data ?? [];
  const [asked, setAsked] = useState(null);
  // A dialog tells of its closing a little later, when the next may be open.
  const forget = () => setAsked((open) => (open === asked ? null : open));
  const remove = () => request(filePath(asked.id), { method: "DELETE" }).then(polled.refresh);
  const turn = (label, cursor) => html`<a class="button" href=${withQuery("#/files", { cursor })}>${label}</a>`;
  const row = (file) => [
    html`${file.filename}<small>${file.id}${projects.length > 1 && ` · ${file.project}`}</small>`,
    bytes(file.bytes),
    html`<code title=${file.sha256}>${file.sha256.slice(0, 12)}</code>`,
    html`<${Ago} time=${file.created_at} />`,
    html`<button aria-label="Delete ${file.filename}" onClick=${() => setAsked({ ...file })}>Delete</button>`,
  ];
  const none = html`<${Empty} title="No files yet">Upload one as you <a href="#/new">start a job</a>.<//>`;
  const table = (page) => html`
    <div class="card">
      <${Table} class="files" label="Files" columns=${["File", "Size", "SHA-256", "Uploaded", "Action"]} rows=${page.data.map(row)} />
    </div>
    <div class="actions">
      ${cursors.length > 0 && turn("Newer", cursors.slice(0, -1))}
      ${page.has_more && turn("Older", [...cursors, page.next_cursor])}
    </div>
  `;
  return html`
    <h1>Files</h1>
    <${Loaded} polled=${polled}>${(page) => (page.data.length || cursors.length ? table(page) : none)}<//>
    ${asked &&
    html`<${DeleteDialog} key=${asked} ids=${[asked.id]} title="Delete ${asked.filename}?" confirm="Delete the file"
      onConfirm=${remove} onClose=${forget}><p>This cannot be undone.</p><//>`}
  `;
}
