// One answer of /v1/chat/completions, as it comes.
import { ApiError, request } from "./api.js";
import { batches } from "./events.js";

const RETRY_MILLISECONDS = 2000;
// These pass by themselves, and soon.
const WAITED_OUT = ["model_loading", "overloaded"];

async function begin(body, signal, onChange) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, signal };
  for (;;) {
    try {
      return await request("v1/chat/completions", { ...options, body: JSON.stringify({ ...body, stream: true }) });
    } catch (error) {
      const { messages } = body;
      const opening = messages.filter(({ role }) => role === "system");
      if (error.code === "plain_text_only" && messages.length > 1 && !opening.length) {
        body = { ...body, messages: messages.slice(-1) };
        onChange({ note: "It has no chat template, and continues each message by itself." });
      } else if (WAITED_OUT.includes(error.code)) {
        onChange({ waiting: error.message.replace(/ Try again\.$/, "") });
        await new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));
      } else throw error;
    }
  }
}

/** `onChange` gets what has changed of `text`, `waiting`, `note` and `finishReason`. */
export async function streamAnswer(body, signal, onChange) {
  let text = "";
  for await (const batch of batches(await begin(body, signal, onChange))) {
    for (const { data } of batch) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(503, chunk);
      const [{ delta, finish_reason: finishReason }] = chunk.choices;
      onChange({ text: (text += delta.content ?? ""), finishReason });
    }
  }
  throw new Error("The answer broke off.");
}
