// Carrying a user's edits from one preset over to another.
import { differences, isSame, valueAt, withValue } from "../lib/documents.js";
import { mainData } from "./schema.js";

/** A preset names an example file, which the service does not have. */
export const startOf = (preset) => withValue(preset.spec, mainData(preset.spec), undefined);

// A model is a name or a section. As a section, its name can be carried apart from its options.
const spelledOut = (spec) => (typeof spec.model === "string" ? { ...spec, model: { name: spec.model } } : spec);
const shortened = (spec) => (isSame(Object.keys(spec.model ?? {}), ["name"]) ? { ...spec, model: spec.model.name } : spec);

const variantAt = (spec, [section]) => valueAt(spec, [section, "type"]);

/**
 * The `spec` for the preset `to`, and the `edits` to pass in at the next change.
 * An edit of a method that `to` does not use, such as LoRA's rank, waits among them for a preset that does.
 */
export function withPreset(spec, from, to, earlier) {
  const [typed, before, after] = [spec, startOf(from), startOf(to)].map(spelledOut);
  const made = differences([before, typed])
    // A method that was switched off comes back with a preset that is about it.
    .filter(({ path }) => !variantAt(before, path) || typed[path[0]] != null)
    .map(({ path }) => ({ path, value: valueAt(typed, path), variant: variantAt(typed, path) }));
  const stands = ({ path, value, variant }) => variant !== variantAt(typed, path) || isSame(value, valueAt(typed, path));
  const isRemade = ({ path, variant }) => made.some((edit) => isSame(edit.path, path) && edit.variant === variant);
  const waiting = earlier.filter((edit) => stands(edit) && !isRemade(edit));

  const fits = ({ path, variant }) => variant === variantAt(after, path);
  // A method that the user chose stays, unless the presets differ in it.
  const isUsersChoice = ({ path }) => variantAt(before, path) === variantAt(after, path);
  const applied = [...waiting.filter(fits), ...made.filter((edit) => fits(edit) || isUsersChoice(edit))];
  // Removing a key that is not there would leave an empty section, which can switch a method on.
  const apply = (each, { path, value }) => (isSame(value, valueAt(each, path)) ? each : withValue(each, path, value));
  return { spec: shortened(applied.reduce(apply, after)), edits: [...waiting, ...made] };
}
