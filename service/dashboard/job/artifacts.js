// Reading a job's files while it writes them.
import { get, jobPath, readArtifact } from "../lib/api.js";
import { usePolling } from "../lib/polling.js";

const listArtifacts = async (job) => (await get(jobPath(job.id, "/artifacts"))).data;
const secondsFor = (job) => (["queued", "running"].includes(job.status) ? 2 : undefined);

export const useArtifacts = (job) => usePolling(() => listArtifacts(job), [job.status], secondsFor(job));

/** The whole rows of a JSON Lines file. Of one that is larger than `mostBytes`, half of that is read from each end. */
export async function readRows(id, path, size, mostBytes) {
  async function rows(start, end) {
    const lines = new TextDecoder().decode(await readArtifact(id, path, start, end)).split("\n");
    return lines.slice(start ? 1 : 0, -1).map((line) => JSON.parse(line));
  }
  if (size <= mostBytes) return rows(0, size);
  return [...(await rows(0, mostBytes / 2)), ...(await rows(size - mostBytes / 2, size))];
}

/** The polled value's `content` is what `read` makes of the file, given its size, or null while there is none. */
export function useArtifact(job, path, read = () => get(jobPath(job.id, `/artifacts/${path}`))) {
  async function load(earlier) {
    const size = (await listArtifacts(job)).find((each) => each.path === path)?.bytes ?? 0;
    return size === earlier?.size ? earlier : { size, content: size ? await read(size) : null };
  }
  return usePolling(load, [job.status, job.attempt], secondsFor(job));
}
