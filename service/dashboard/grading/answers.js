// The graded answers, a page at a time: the expected one, the tuned model's and the base's side by side.
import { bytes, count, words } from "../lib/format.js";
import { graderOf, scoreFormat } from "../lib/scores.js";
import { saveCsv } from "../lib/spreadsheet.js";
import { html, useMemo } from "../lib/ui.js";
import { Empty, Notice, Search, Switch } from "../parts/basics.js";
import { answerLabel } from "./classes.js";
import { MOST_BYTES, PREDICTIONS, VIEWS, asTable, byView, inClass, outcome, own, usualPassMark, withText } from "./predictions.js";

const PAGE_ROWS = 25;
const TONES = { right: "good", wrong: "error", failed: "warning" };

const Text = ({ title, text, children }) => html`
  <div><small>${title}${children}</small><p dir="auto">${text === "" ? html`<span class="muted">Empty</span>` : (text ?? "–")}</p></div>
`;

function Answer({ title, text, score, error, isCutOff, judging: { passMark, format } }) {
  const result = outcome(score, passMark);
  const verdict = result === "failed" ? "Grader failed" : result && words(result) + (format ? `: ${format(score)}` : "");
  return html`
    <${Text} title=${title} text=${text}>
      ${result && html`<span class="badge ${TONES[result]}">${verdict}</span>`}
      ${isCutOff && html`<span class="badge warning">Cut off</span>`}
      ${error && html`<span class="problem">${error}</span>`}
    <//>
  `;
}

const Row = ({ row, name, hasBase, judging }) => html`
  <li>
    <${Text} title="${row.source}:${row.line}" text=${row.prompt} />
    <${Text} title="Expected" text=${row.expected} />
    <${Answer} title=${hasBase ? "Tuned" : "Answer"} text=${row.answer} score=${own(row.scores, name)} error=${own(row.errors, name)}
      isCutOff=${row.finish_reason === "length"} judging=${judging} />
    ${hasBase &&
    html`<${Answer} title="Base" text=${row.base_answer} score=${own(row.base_scores, name)} error=${own(row.base_errors, name)}
      judging=${judging} />`}
  </li>
`;

function Pages({ page, total, onChange }) {
  const last = Math.ceil(total / PAGE_ROWS);
  return html`
    <div class="actions">
      <span class="muted">${count((page - 1) * PAGE_ROWS + 1)} to ${count(Math.min(page * PAGE_ROWS, total))} of ${count(total)}</span>
      <button disabled=${page === 1} onClick=${() => onChange(page - 1)}>Previous</button>
      <button disabled=${page === last} onClick=${() => onChange(page + 1)}>Next</button>
    </div>
  `;
}

/** `filters` are those of the address, and `onChange` takes the ones to change. */
export function Answers({ job, report, name, rows, size, filters, onChange }) {
  const { labels } = report.graders[name];
  const grader = graderOf(job.spec, name);
  const { text, expected, answered, mark } = filters;
  const hasBase = rows.some((row) => row.base_answer != null);
  const usualMark = useMemo(() => usualPassMark(rows, name, grader), [rows, name]);
  const passMark = usualMark === null ? 1 : (mark ?? usualMark);
  const chosenClass = labels?.classes[expected];
  const ofClass = useMemo(
    () => (chosenClass ? inClass(rows, name, labels.classes, expected, answered) : rows),
    [rows, name, expected, answered],
  );
  const found = useMemo(() => byView(withText(ofClass, text), name, passMark), [ofClass, name, text, passMark]);

  const isOffered = (view) => view === filters.show || ({ fixed: hasBase, broken: hasBase, failed: found.failed.length }[view] ?? true);
  const views = Object.keys(VIEWS).filter(isOffered);
  const view = views.includes(filters.show) ? filters.show : "all";
  const shown = found[view];
  const page = Math.max(1, Math.min(Math.floor(filters.page), Math.ceil(shown.length / PAGE_ROWS)));
  const judging = { passMark, format: usualMark !== null && scoreFormat(job.spec, name) };
  const save = () => saveCsv(`${job.id}-answers.csv`, asTable(shown, Object.keys(report.graders), hasBase));
  return html`
    <div class="toolbar" role="search">
      <${Switch} label="Answers to show" value=${view} onChange=${(show) => onChange({ show })}
        options=${views.map((each) => [each, html`${VIEWS[each][0]} <span class="muted">${count(found[each].length)}</span>`])} />
      <${Search} label="Text" placeholder="Search the text" value=${text} onChange=${(text) => onChange({ text })} />
      ${usualMark !== null &&
      html`<label class="range">
        Right from <input type="number" step="any" value=${passMark} onChange=${({ target }) => onChange({ mark: target.value })} />
      </label>`}
      <button disabled=${!shown.length} onClick=${save}>Download as CSV</button>
    </div>
    ${chosenClass &&
    html`<div class="toolbar">
      <span>
        Expected <strong>${chosenClass.label}</strong>
        ${answered !== null && html`, answered <strong>${answerLabel(labels.classes, answered)}</strong>`}
      </span>
      <button onClick=${() => onChange({ expected: null, answered: null })}>Show all classes</button>
    </div>`}
    ${size > MOST_BYTES && html`<${Notice}>These are from the first ${bytes(MOST_BYTES)}. Download ${PREDICTIONS} for all.<//>`}
    ${shown.length
      ? html`
          <ol class="card graded" aria-label="Answers">
            ${shown
              .slice((page - 1) * PAGE_ROWS, page * PAGE_ROWS)
              .map((row) => html`<${Row} key=${row} row=${row} name=${name} hasBase=${hasBase} judging=${judging} />`)}
          </ol>
          <${Pages} page=${page} total=${shown.length} onChange=${(page) => onChange({ page }, true)} />
        `
      : html`<${Empty} title="No answer matches" />`}
  `;
}
