// The frame around every page, and the choice of page.
import { key, signOut, useIsKeyRefused } from "./lib/key.js";
import { useRoute } from "./lib/route.js";
import { THEMES, setTheme, useTheme } from "./lib/theme.js";
import { html, render, useEffect, useRef } from "./lib/ui.js";
import { AliasPage, AliasesPage } from "./pages/aliases.js";
import { ComparePage } from "./pages/compare.js";
import { FilesPage } from "./pages/files.js";
import { JobPage } from "./pages/job.js";
import { JobsPage } from "./pages/jobs.js";
import { NewJobPage } from "./pages/new-job.js";
import { SignInPage } from "./pages/sign-in.js";
import { SweepPage } from "./pages/sweep.js";
import { SweepsPage } from "./pages/sweeps.js";
import { WorkersPage } from "./pages/workers.js";
import { Boundary, Empty } from "./parts/basics.js";

function Page({ route: { section, id, tab, query } }) {
  if (section === "jobs") return id ? html`<${JobPage} id=${id} tab=${tab} />` : html`<${JobsPage} query=${query} />`;
  if (section === "sweeps") return id ? html`<${SweepPage} id=${id} />` : html`<${SweepsPage} query=${query} />`;
  if (section === "aliases") return html`<${id ? AliasPage : AliasesPage} name=${id} query=${query} />`;
  if (section === "files") return html`<${FilesPage} query=${query} />`;
  if (section === "compare") return html`<${ComparePage} key=${String(query)} ids=${query.getAll("job")} />`;
  if (section === "new") return html`<${NewJobPage} key=${String(query)} from=${query.get("from")} />`;
  if (section === "workers") return html`<${WorkersPage} />`;
  return html`<${Empty} title="There is no such page"><a href="#/jobs">See the jobs</a><//>`;
}

function App() {
  const route = useRoute();
  const isRefused = useIsKeyRefused();
  const { choice } = useTheme();
  const main = useRef();
  const page = `${route.section}/${route.id}`;

  // Or the focus would be lost with the link that led here.
  const isFirstPage = useRef(true);
  useEffect(() => {
    if (!isFirstPage.current) main.current.focus({ preventScroll: true });
    isFirstPage.current = false;
    scrollTo(0, 0);
  }, [page]);

  const link = (section, label) =>
    html`<a href="#/${section}" aria-current=${route.section === section ? "page" : null}>${label}</a>`;
  return html`
    <button class="skip" onClick=${() => main.current.focus()}>Skip to the content</button>
    <header class="top">
      <a class="brand" href="#/jobs"><img src="dashboard/icon.svg" alt="" />Tuneyard</a>
      <nav aria-label="Pages">${link("jobs", "Jobs")}${link("sweeps", "Sweeps")}${link("aliases", "Aliases")}${link("files", "Files")}${link("workers", "Workers")}<a href="docs">API</a></nav>
      <select aria-label="Theme" value=${choice} onChange=${(event) => setTheme(event.target.value)}>
        ${Object.entries(THEMES).map(([name, label]) => html`<option value=${name}>${label}</option>`)}
      </select>
      ${key() && !isRefused && html`<button onClick=${signOut}>Sign out</button>`}
      <a class="button primary" href="#/new">New job</a>
    </header>
    <main ref=${main} tabindex="-1">
      ${isRefused ? html`<${SignInPage} />` : html`<${Boundary} key=${page}><${Page} route=${route} /><//>`}
    </main>
  `;
}

render(html`<${App} />`, document.body);
