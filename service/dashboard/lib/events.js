// A job's event stream. `EventSource` cannot send a key, so it is read through `fetch`.
import { jobPath, request } from "./api.js";
import { useEffect, useReading, useRef, useState } from "./ui.js";

const RECONNECT_MILLISECONDS = 2000;

/** The messages, as many at a time as have come. The service writes each field on one line. */
export async function* batches(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    const fields = (block) => block.split("\n").map((line) => line.split(/: (.*)/s));
    yield blocks.map((block) => Object.fromEntries(fields(block))).filter((message) => message.data);
  }
}

/** The stored events so far. `onNews` is called after those, and after each progress event. */
export function useEvents(id, hasEnded, onNews) {
  const [events, setEvents] = useState([]);
  const lastId = useRef();
  // A browser opens only six connections to a host, so tabs in the background must not hold one.
  const isHidden = useReading(document, "visibilitychange", () => document.hidden);

  useEffect(() => {
    if (isHidden) return;
    const stop = new AbortController();
    async function follow() {
      const headers = lastId.current ? { "Last-Event-ID": lastId.current } : {};
      for await (const batch of batches(await request(jobPath(id, "/events"), { headers, signal: stop.signal }))) {
        const stored = batch.filter((message) => message.id);
        lastId.current = stored.at(-1)?.id ?? lastId.current;
        if (stored.length) setEvents((earlier) => [...earlier, ...stored.map((message) => JSON.parse(message.data))]);
        if (batch.length) onNews();
      }
    }
    (async () => {
      while (!stop.signal.aborted) {
        // The page's polling is what tells the user of a failure.
        const isWhole = await follow().then(() => true, () => false);
        if (isWhole && hasEnded) return;
        await new Promise((resolve) => setTimeout(resolve, RECONNECT_MILLISECONDS));
      }
    })();
    return () => stop.abort();
  }, [id, hasEnded, isHidden]);

  return events;
}
