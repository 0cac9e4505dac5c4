// Making a task: connect, pick tables, shape them, review.
import { act, api, resource, session, taskPath } from "./api.js";
import { h } from "./dom.js";
import { newDraft, newShape, taskOf } from "./draft.js";
import { action, callout, count, field, grid, loaded, plural, problems, taskLink } from "./parts.js";
import { shapingStep } from "./shaping.js";

const MODES = { "": "The target's default", mirror: "Mirror", soft_delete: "Soft delete", history: "History", changes: "A log of changes" };
const EXISTING = { "": "Refuse", replace: "Replace them", repair: "Write only what differs" };
const NEW_ONLY = { "If-Match": 0 };

export function wizardPage() {
  const draft = newDraft();
  const send = (what, json, query) => api("POST", `/console/drafts/${encodeURIComponent(draft.name.trim())}/${what}`, { json, query });
  const put = (query) => api("PUT", taskPath(draft.name.trim()), { json: taskOf(draft), query, headers: NEW_ONLY });
  const survey = resource(async () => {
    await api("PUT", taskPath(draft.name.trim()), { json: taskOf(draft, []), query: { dry_run: true }, headers: NEW_ONLY });
    return send("survey", taskOf(draft, []));
  });
  const file = resource(() => put({ dry_run: true }));
  const findings = resource(() => send("check", taskOf(draft)));
  const catalog = () => survey.value?.tables ?? [];
  let [step, search, saved] = [0, "", false];

  const input = (key, attributes = {}) => {
    const oninput = (event) => {
      draft[key] = event.target.value;
      if (key !== "tags") Object.assign(survey, { value: null, error: "" });
    };
    return h("input", { value: draft[key], oninput, spellcheck: "false", autocomplete: "off", ...attributes });
  };
  const select = (key, options) =>
    h(
      "select",
      { value: draft[key], onchange: (event) => (draft[key] = event.target.value) },
      Object.entries(options).map(([value, label]) => h("option", { value }, label)),
    );

  async function test() {
    survey.value = null;
    await survey.load();
    const found = survey.value;
    if (!found || found.source_error) return false;
    for (const name of draft.tables.keys()) if (!found.tables.some((table) => table.name === name)) draft.tables.delete(name);
    return !found.target_errors.default;
  }

  function connect() {
    const found = survey.value;
    const outcome = (error, good) => found && (error ? callout("bad", error) : callout("good", good));
    const url = (key, placeholder) => input(key, { required: true, placeholder, class: "mono" });
    return [
      h(
        "section.card.pair.padded",
        field("Name", input("name", { required: true, autofocus: true, placeholder: "shop" })),
        field("Tags", input("tags", { placeholder: "core, eu" }), "Tasks that share a tag can be stopped and started together."),
      ),
      h(
        ".pair",
        h(
          "section.card.padded.stack",
          field("Source URL", url("source", "postgresql://repl:${DB_PASSWORD}@db1/shop"), "${NAME} is a variable that the server shares."),
          h(
            "label.choice",
            h("input", { type: "checkbox", checked: draft.prepare, onchange: () => (draft.prepare = !draft.prepare) }),
            "Let the task alter the source's tables where it must",
          ),
          outcome(found?.source_error, `Connected. It has ${plural(catalog().length, "table")}.`),
        ),
        h(
          "section.card.padded.stack",
          field("Target URL", url("target", "postgresql://etl@db2/shop")),
          h(".pair", field("Mode", select("mode", MODES)), field("If a table has rows", select("existing", EXISTING))),
          outcome(found?.target_errors.default, "Connected."),
        ),
      ),
      survey.error && callout("bad", survey.error),
    ];
  }

  function pick() {
    const shown = catalog().filter((table) => table.name.toLowerCase().includes(search.toLowerCase()));
    const tick = (label, tables) => {
      const checked = tables.length > 0 && tables.every((table) => draft.tables.has(table.name));
      const toggle = ({ name }) => (checked ? draft.tables.delete(name) : draft.tables.set(name, draft.tables.get(name) ?? newShape()));
      return h("input", { type: "checkbox", "aria-label": label, checked, onchange: () => tables.forEach(toggle) });
    };
    const row = (table) => [
      tick(table.name, [table]), h("strong", table.name), table.key.join(", ") || h("span.muted", "none"),
      count(table.columns.length), count(table.estimated_rows),
    ];
    const oninput = (event) => (search = event.target.value);
    return h(
      "section.card.picking",
      h(
        ".toolbar",
        h("input", { type: "search", placeholder: "Find a table", "aria-label": "Find a table", value: search, oninput, autofocus: true }),
        h("span.muted", `${count(draft.tables.size)} of ${plural(catalog().length, "table")} chosen`),
      ),
      grid([tick("All tables", shown), "Table", "Key", "Columns>", "Rows, about>"], shown.map(row), "No table matches."),
    );
  }

  function review() {
    const outcome = (found) => [found.ready && callout("good", "Ready to run."), problems(found)];
    return h(
      ".pair",
      h("section.card.padded.stack", h("h2", "Task file"), loaded(file, ({ text }) => h("pre", { tabindex: 0, "aria-label": "Task file" }, text))),
      h("section.card.padded.stack", h("h2", "Preflight"), loaded(findings, outcome)),
    );
  }

  const afresh = (...held) => held.forEach((each) => Object.assign(each, { value: null, error: "" }).load());
  const steps = [
    { label: "Connect", view: connect, done: async () => (survey.value && !survey.value.source_error && !survey.value.target_errors.default) || test() },
    { label: "Tables", view: pick, done: () => draft.tables.size > 0 },
    { label: "Shape", ...shapingStep(draft, catalog, send) },
    { label: "Review", view: review, enter: () => afresh(file, findings) },
  ];

  function go(index) {
    step = index;
    steps[step].enter?.();
  }

  const create = (start) => async () => {
    const { name } = await put();
    saved = true;
    try {
      if (start) await api("POST", `${taskPath(name)}/start`);
    } finally {
      location.hash = taskLink(name);
    }
    return `Created ${name}.`;
  };

  function onsubmit(event) {
    event.preventDefault();
    if (step < steps.length - 1) act("next", async () => void ((await (steps[step].done?.() ?? true)) && go(step + 1)));
  }

  const crumb = ({ label }, index) =>
    h("li", h("button", { type: "button", disabled: index > step, "aria-current": index === step && "step", onclick: () => go(index) }, h("span", index + 1), label));
  const tryOut = () => document.querySelector("form").reportValidity() && test();

  return {
    title: "New task",
    unsaved: () => !saved && draft.source !== "",
    view: () =>
      h(
        "form.stack",
        { onsubmit },
        h(".heading", h("h1", "New task"), h("ol.steps", steps.map(crumb))),
        h(".stack", { key: step }, steps[step].view()),
        h(
          ".actions.footer",
          step > 0 && h("button", { type: "button", onclick: () => go(step - 1) }, "Back"),
          step === steps.length - 1 && action("Check again", findings.load),
          step === 0 && action("Test connections", tryOut),
          step < steps.length - 1
            ? h("button.primary", { disabled: step === 1 && !draft.tables.size, "aria-busy": session.busy.has("next") }, "Next")
            : [action("Create", create(false)), action("Create and start", create(true), { class: "primary", disabled: !findings.value?.ready })],
        ),
      ),
  };
}
