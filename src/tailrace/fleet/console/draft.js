// What the wizard has been told, and the task file that it amounts to.

export const newDraft = () => ({ name: "", tags: "", source: "", target: "", prepare: false, mode: "", existing: "", tables: new Map() });

/** `columns` holds {exclude, critical, rename, cast} by the source's name. */
export const newShape = () => ({ as: "", where: "", columns: new Map(), derived: [] });

const given = (entries) => Object.fromEntries(entries.filter(([, value]) => value && Object.keys(value).length));
// The task file would read ${...} in a table's or column's name as a variable.
const literal = (name) => name.replaceAll("${", () => "$${");

export function entryOf(name, shape) {
  const kept = [...shape.columns].filter(([, column]) => !column.exclude);
  const flagged = (key) => [...shape.columns].filter(([, column]) => column[key]).map(([column]) => literal(column));
  const texts = (key) => given(kept.map(([column, choices]) => [column, choices[key]?.trim()]));
  const keys = given([
    ["as", shape.as.trim()],
    ["where", shape.where.trim()],
    ["critical", flagged("critical")],
    ["exclude", flagged("exclude")],
    ["rename", texts("rename")],
    ["cast", texts("cast")],
    ["derive", given(shape.derived.filter((column) => column.name.trim()).map((column) => [column.name.trim(), column.sql.trim()]))],
  ]);
  return Object.keys(keys).length ? { name: literal(name), ...keys } : literal(name);
}

function endpoint(url, options) {
  const chosen = given(Object.entries(options));
  return Object.keys(chosen).length ? { url: url.trim(), ...chosen } : url.trim();
}

export function taskOf(draft, tables = [...draft.tables.keys()]) {
  return given([
    ["name", draft.name.trim()],
    ["tags", draft.tags.split(",").map((tag) => tag.trim()).filter(Boolean)],
    ["source", endpoint(draft.source, { prepare: draft.prepare && "auto" })],
    ["target", endpoint(draft.target, { mode: draft.mode, on_existing: draft.existing })],
    ["tables", tables.map((name) => entryOf(name, draft.tables.get(name)))],
  ]);
}
