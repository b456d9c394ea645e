// Chatting with a job's model and with the one that it started from, side by side. Nothing of it is kept.
import { get } from "../lib/api.js";
import { streamAnswer } from "../lib/chat.js";
import { count } from "../lib/format.js";
import { modelName, trains } from "../lib/jobs.js";
import { usePolling } from "../lib/polling.js";
import { html, useEffect, useRef, useState } from "../lib/ui.js";
import { Check, Empty, Loaded, Trouble } from "../parts/basics.js";

const SIDES = ["base", "tuned"];

/** Each side hears only its own answers, and only of the turns that it has answered. */
function messagesOf(side, system, turns, prompt) {
  const earlier = turns
    .filter((turn) => turn[side]?.finishReason)
    .flatMap((turn) => [{ role: "user", content: turn.prompt }, { role: "assistant", content: turn[side].text }]);
  return [...(system ? [{ role: "system", content: system }] : []), ...earlier, { role: "user", content: prompt }];
}

function Answer({ label, answer: { text, waiting, note, error, finishReason, isOver } }) {
  const ending = finishReason === "length" ? " · cut off" : isOver && !finishReason && !error && " · stopped";
  return html`
    <div class="answer" role="group" aria-label=${label} aria-busy=${!isOver}>
      <small>${label}${ending}</small>
      ${text || finishReason
        ? html`<p dir="auto">${text}</p>`
        : !isOver && html`<p class="muted">${waiting ?? "Waiting for the model. The first answer has to load it."}</p>`}
      ${note && html`<small>${note}</small>`}
      <${Trouble} error=${error} />
    </div>
  `;
}

function Settings({ job, steps, settings, onChange }) {
  const bound = (key) => ({ id: `chat-${key}`, value: settings[key], onInput: (event) => onChange({ [key]: event.target.value }) });
  const field = (key, label, control, kind = "") =>
    html`<div class="field ${kind}"><label for="chat-${key}">${label}</label>${control}</div>`;
  const option = (step) => html`<option value=${step}>${step ? `The checkpoint of step ${count(Number(step))}` : "The export"}</option>`;
  return html`
    <div class="fields">
      ${field("step", "Tuned model", html`<select ...${bound("step")}>${steps.map(option)}</select>`)}
      ${field("temperature", "Temperature", html`<input type="number" min="0" max="100" step="any" placeholder="The model's own" ...${bound("temperature")} />`)}
      ${field("tokens", "Most tokens of an answer", html`<input type="number" min="1" max="32768" required ...${bound("tokens")} />`)}
      ${field("system", "System message", html`<textarea rows="1" dir="auto" ...${bound("system")} />`, "wide")}
    </div>
    <${Check} checked=${settings.withBase} onChange=${(withBase) => onChange({ withBase })}>
      Also ask the base model, ${modelName(job.spec)}
    <//>
  `;
}

function Chat({ job, steps }) {
  const first = { step: steps[0], temperature: "0", tokens: "256", system: job.spec.data.system ?? "", withBase: true };
  const [settings, setSettings] = useState(first);
  const [turns, setTurns] = useState([]);
  const [prompt, setPrompt] = useState("");
  const stop = useRef();
  const form = useRef();
  useEffect(() => () => stop.current?.abort(), []);
  useEffect(() => void (turns.length && form.current.scrollIntoView({ block: "nearest" })), [turns.length]);
  const isBusy = turns.some((turn) => SIDES.some((side) => turn[side] && !turn[side].isOver));
  const step = steps.includes(settings.step) ? settings.step : steps[0];

  async function ask(id, side, signal) {
    const change = (changes) =>
      setTurns((all) => all.map((turn) => (turn.id === id ? { ...turn, [side]: { ...turn[side], ...changes } } : turn)));
    const body = {
      model: `job:${job.id}${step && `@${step}`}${side === "base" ? ":base" : ""}`,
      messages: messagesOf(side, settings.system, turns, prompt),
      temperature: settings.temperature === "" ? null : Number(settings.temperature),
      max_completion_tokens: Number(settings.tokens),
    };
    const error = await streamAnswer(body, signal, change).catch((caught) => !signal.aborted && caught);
    change({ error, isOver: true });
  }

  function send(event) {
    event.preventDefault();
    if (isBusy || !prompt.trim()) return;
    const id = Symbol();
    stop.current = new AbortController();
    setTurns([...turns, { id, prompt, step, tuned: {}, base: settings.withBase && {} }]);
    ask(id, "tuned", stop.current.signal);
    if (settings.withBase) ask(id, "base", stop.current.signal);
    setPrompt("");
  }

  function onKeyDown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.current.requestSubmit();
  }

  const label = (side, turn) => (side === "base" ? "Base" : turn.step ? `Tuned, at step ${count(Number(turn.step))}` : "Tuned");
  return html`
    ${turns.map(
      (turn) => html`
        <section class="card sample" key=${turn.id}>
          <h2 dir="auto">${turn.prompt}</h2>
          <div class="answers">
            ${SIDES.map((side) => turn[side] && html`<${Answer} label=${label(side, turn)} answer=${turn[side]} />`)}
          </div>
        </section>
      `,
    )}
    <form class="card" ref=${form} onSubmit=${send}>
      <div class="field">
        <label for="chat-prompt">Message</label>
        <textarea id="chat-prompt" rows="3" dir="auto" value=${prompt} onInput=${(event) => setPrompt(event.target.value)} onKeyDown=${onKeyDown} />
      </div>
      <div class="toolbar">
        <button class="primary" disabled=${isBusy}>Send</button>
        <button type="button" disabled=${!isBusy} onClick=${() => stop.current.abort()}>Stop</button>
        <button type="button" disabled=${isBusy || !turns.length} onClick=${() => setTurns([])}>New chat</button>
        <small class="hint">Enter sends, and Shift+Enter adds a line. The chat is not kept.</small>
      </div>
      <${Settings} job=${job} steps=${steps} settings=${{ ...settings, step }} onChange=${(changes) => setSettings({ ...settings, ...changes })} />
    </form>
  `;
}

export const canChat = (job) => trains(job) && (job.status === "succeeded" || job.checkpoint_step != null);

export function Playground({ job }) {
  const load = () => get(`v1/fine_tuning/jobs/${job.id}/checkpoints`, { limit: 100 });
  const show = ({ data }) => {
    const steps = [...(job.status === "succeeded" ? [""] : []), ...data.map((each) => String(each.step_number))];
    return steps.length ? html`<${Chat} job=${job} steps=${steps} />` : html`<${Empty} title="No checkpoint is kept" />`;
  };
  return html`<${Loaded} polled=${usePolling(load, [job.checkpoint_step])}>${show}<//>`;
}
