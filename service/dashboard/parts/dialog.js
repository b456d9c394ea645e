import { useAction } from "../lib/polling.js";
import { html, useLayoutEffect, useRef } from "../lib/ui.js";
import { Trouble } from "./basics.js";

/** Asks before it runs `onConfirm`, and stays open if that fails. */
export function Dialog({ title, confirm, isDangerous, isBlocked, onConfirm, onClose, children }) {
  const dialog = useRef();
  const action = useAction();
  useLayoutEffect(() => dialog.current.showModal(), []);
  const close = () => dialog.current?.close();

  function submit(event) {
    event.preventDefault();
    if (!action.isBusy) action.start(() => onConfirm().then(close));
  }
  return html`
    <dialog ref=${dialog} aria-label=${title} onClose=${onClose}>
      <form onSubmit=${submit}>
        <h2>${title}</h2>
        ${children}
        <${Trouble} error=${action.error} />
        <div class="actions">
          <button type="button" onClick=${close}>Back</button>
          <button class=${isDangerous ? "danger" : "primary"} disabled=${isBlocked}>${confirm}</button>
        </div>
      </form>
    </dialog>
  `;
}
