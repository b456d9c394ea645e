// The form's fields come from the service's own schema, so a new spec key needs no change here.
import { get } from "../lib/api.js";
import { isObject, isSame, leafPaths, valueAt, withValue } from "../lib/documents.js";

/** What a key can hold: the sections among its `variants`, and the plain values among its `kinds`. */
function nodeOf(schema, components) {
  function members(each) {
    const resolved = each.$ref ? components[each.$ref.split("/").at(-1)] : each;
    return (resolved.anyOf ?? resolved.oneOf)?.flatMap(members) ?? [resolved];
  }
  const all = members(schema);
  const variant = ({ properties, description, required = [] }) => ({
    description,
    type: properties.type?.const,
    kind: properties.kind?.const,
    required,
    keys: new Map(Object.entries(properties).map(([key, inner]) => [key, nodeOf(inner, components)])),
  });
  return {
    description: schema.description,
    default: schema.default,
    isNullable: all.some((each) => each.type === "null"),
    variants: all.filter((each) => each.properties).map(variant),
    kinds: all.filter((each) => !each.properties && each.type !== "null"),
    // For a list of sections. It is made on demand, as a grader can hold graders.
    item() {
      const item = all.filter((each) => each.items).map((each) => nodeOf(each.items, components))[0];
      return item?.variants.length && !item.kinds.length ? item : undefined;
    },
  };
}

let loaded;

export async function loadSchema() {
  if (!loaded) {
    const { schemas } = (await get("openapi.json")).components;
    loaded = nodeOf(schemas.Job.properties.spec, schemas);
  }
  return loaded;
}

export const isDataSource = (node) => node.variants.some((variant) => variant.keys.has("dataset"));

const kindOf = (spec) => spec?.kind ?? "train";

/** The path of the data that a job of its kind cannot do without. */
export const mainData = (spec) => ["data", kindOf(spec) === "evaluate" ? "eval" : "train"];

function variantOf(node, value) {
  // A kind that does not exist is the service's to refuse.
  if (node.variants[0]?.kind) return node.variants.find(({ kind }) => kind === kindOf(value)) ?? node.variants[0];
  const isSection = isObject(value) ? !isDataSource(node) : value === undefined && !node.isNullable && !node.kinds.length;
  if (!isSection) return undefined;
  const type = value?.type ?? node.default?.type;
  return node.variants.length > 1 ? node.variants.find((variant) => variant.type === type) : node.variants[0];
}

/**
 * A row for each key that the document has or could have, with its `path`, its dotted `field` and its `node`.
 * A row that chooses its section's variant has `choosesVariant`, and an unknown key's row has no node.
 */
export function rowsOf(node, value, path = [], isRequired = false) {
  const row = { path, field: path.join("."), node, isRequired };
  const variant = variantOf(node, value);
  const choosesVariant = path.length > 0 && !node.kinds.length && (node.isNullable || node.variants.length > 1);
  if (!variant) return [{ ...row, choosesVariant }];
  const known = [...variant.keys]
    .filter(([key]) => key !== "type" && key !== "kind")
    .flatMap(([key, inner]) => rowsOf(inner, valueAt(value, [key]), [...path, key], variant.required.includes(key)));
  const unknown = Object.keys(value ?? {})
    .filter((key) => !variant.keys.has(key))
    .map((key) => ({ path: [...path, key], field: [...path, key].join(".") }));
  return [...(choosesVariant ? [{ ...row, choosesVariant, variant }] : []), ...known, ...unknown];
}

/** The row that a problem belongs to: its own, or that of the nearest key that holds it. */
export const rowFor = (rows, { field }) => rows.findLast((row) => `${field}.`.startsWith(`${row.field}.`));

export function withoutDefaults(schema, spec) {
  let short = kindOf(spec) === kindOf() ? {} : { kind: spec.kind };
  for (const { path, node, choosesVariant, variant } of rowsOf(schema, spec)) {
    const whole = valueAt(spec, path);
    const item = Array.isArray(whole) && node?.item();
    const value = item ? whole.map((each) => ({ type: each.type, ...withoutDefaults(item, each) })) : whole;
    if (!choosesVariant && !isSame(value, node?.default ?? null)) short = withValue(short, path, value);
    if (variant && (node.isNullable || variant.type !== node.default?.type)) {
      short = withValue(short, path, variant.type ? { type: variant.type } : {});
    }
  }
  return short;
}

export const fieldsSetIn = (document) => leafPaths(document).map((path) => path.join("."));
