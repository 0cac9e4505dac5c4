// Tokens, and the audit log.
import { act, api, resource } from "./api.js";
import { h } from "./dom.js";
import { action, ask, grid, loaded, moment } from "./parts.js";

export function accessPage() {
  const tokens = resource(() => api("GET", "/tokens"));
  const path = (name) => `/tokens/${encodeURIComponent(name)}`;
  tokens.load();

  function onsubmit(event) {
    event.preventDefault();
    const form = event.target;
    act("token", async () => {
      const { name, token } = await api("POST", path(form.holder.value.trim()), { query: { role: form.level.value } });
      form.reset();
      ask(`The token of ${name}`, () => [h("pre", token), h("p.muted", "Copy it now: it is not shown again.")]);
      await tokens.load();
    });
  }

  const revoke = (name) => async () => {
    if (await ask(`Revoke ${name}?`, () => h("p", "It stops working at once."), "Revoke", "danger")) await api("DELETE", path(name));
    await tokens.load();
  };
  const row = ({ name, role, created_at: made }) => [
    h("strong", name), role, moment(made), action("Revoke", revoke(name), { key: `revoke ${name}`, class: "plain small" }),
  ];
  return {
    title: "Access",
    view: () => [
      h(".heading", h("h1", "Access"), h("span.muted", "A viewer watches. An operator also starts, stops, verifies and reloads. An admin does everything.")),
      h(
        "section.card",
        h(
          "form.toolbar",
          { onsubmit },
          h("input", { name: "holder", required: true, placeholder: "Who it is for", "aria-label": "Name" }),
          h("select", { name: "level", "aria-label": "Role" }, ["viewer", "operator", "admin"].map((role) => h("option", role))),
          h("button.primary", "Add token"),
        ),
        loaded(tokens, (found) => grid(["Name", "Role", "Made", ">"], found.map(row), "No tokens are stored.")),
      ),
    ],
  };
}

export function auditPage(every) {
  const actions = resource(() => api("GET", "/audit", { query: { limit: 500 } }));
  every(5, actions.load);
  const row = ({ time, who, address, action: what, status, detail }) => [
    h("time", moment(time)), h("strong", who), address, h(".mono", what.replace("/api/v1", "")),
    h("span.badge", { class: status === null ? "quiet" : status < 300 ? "good" : "bad" }, status ?? "unanswered"), h(".cut", { title: detail }, detail),
  ];
  return {
    title: "Audit",
    view: () => [
      h(".heading", h("h1", "Audit"), h("span.muted", "The last 500 requests that could change something.")),
      h("section.card", loaded(actions, (found) => grid(["Time", "Who", "From", "Request", "Answer", "Detail"], found.map(row)))),
    ],
  };
}
