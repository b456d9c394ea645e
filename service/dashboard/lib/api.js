// Calls to the service. Paths are relative, so that a proxy may serve it under a prefix.
import { parseExactly } from "./documents.js";
import { key, setKeyRefused } from "./key.js";
import { withQuery } from "./route.js";

export class ApiError extends Error {
  /** A `status` of 0 is no answer at all. A proxy's answer has no `error`. */
  constructor(status, body) {
    super(body?.error?.message ?? (status ? `The service answered ${status}.` : "The service does not answer."));
    this.status = status;
    this.code = body?.error?.code;
    this.problems = body?.error?.problems ?? [];
  }
}

const authorization = (secret = key()) => (secret ? { Authorization: `Bearer ${secret}` } : {});

function errorOf(status, body) {
  if (status === 401) setKeyRefused(true);
  return new ApiError(status, body);
}

export async function request(path, { headers, secret, ...options } = {}) {
  let response;
  try {
    response = await fetch(path, { cache: "no-store", headers: { ...authorization(secret), ...headers }, ...options });
  } catch {
    throw new ApiError(0);
  }
  if (!response.ok) throw errorOf(response.status, await response.json().catch(() => null));
  return response;
}

export const get = async (path, query = {}) => (await request(withQuery(path, query))).json();

export async function post(path, body, headers) {
  const options = { method: "POST", body, headers: { "Content-Type": "application/json", ...headers } };
  return parseExactly(await (await request(path, options)).text());
}

export const jobPath = (id, rest = "") => `jobs/${encodeURIComponent(id)}${rest}`;

export const getExactly = async (path) => parseExactly(await (await request(path)).text());

export const getJob = (id) => getExactly(jobPath(id));

export async function readArtifact(id, path, start, end) {
  if (start >= end) return new Uint8Array();
  const response = await request(jobPath(id, `/artifacts/${path}`), { headers: { Range: `bytes=${start}-${end - 1}` } });
  return new Uint8Array(await response.arrayBuffer());
}

/** The browser fetches it by itself, straight to disk, through a link that needs no key. */
export async function download(id, path) {
  const { url } = await post(withQuery(jobPath(id, "/links"), { path }));
  Object.assign(document.createElement("a"), { href: `.${url}`, download: "" }).click();
}

// A browser hashes a file only whole, in memory, and only on HTTPS or localhost.
const MOST_HASHED_BYTES = 256 << 20;

/** Bytes that the project has already are not sent again. */
export async function upload(file, onProgress, signal) {
  if (crypto.subtle && file.size <= MOST_HASHED_BYTES) {
    const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", await file.arrayBuffer()));
    const sha256 = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
    signal.throwIfAborted();
    try {
      return await post("files/reuse", JSON.stringify({ sha256, filename: file.name }));
    } catch (error) {
      if (error.status !== 404) throw error;
    }
  }
  signal.throwIfAborted();
  return send(file, onProgress, signal);
}

/** Not through `fetch`, which tells nothing of an upload's progress. */
function send(file, onProgress, signal) {
  const body = new FormData();
  body.append("file", file);
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", "files");
    call.responseType = "json";
    for (const header of Object.entries(authorization())) call.setRequestHeader(...header);
    call.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    call.onloadend = () => (call.status === 201 ? resolve(call.response) : reject(errorOf(call.status, call.response)));
    signal.addEventListener("abort", () => call.abort());
    call.send(body);
  });
}
