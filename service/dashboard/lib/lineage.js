// Aliases, and what jobs came from.
import { get, jobPath, request } from "./api.js";
import { withQuery } from "./route.js";

export const aliasPath = (name, rest = "") => `aliases/${encodeURIComponent(name)}${rest}`;

export const aliasLink = (name, project) => withQuery(`#/aliases/${name}`, { project });

export const filePath = (id, rest = "") => `files/${encodeURIComponent(id)}${rest}`;

export const getLineage = (id) => get((id.startsWith("file-") ? filePath : jobPath)(id, "/lineage"));

export const send = (method, path, body) =>
  request(path, { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
