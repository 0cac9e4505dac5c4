// What the buttons of a task's page do, with their questions and their answers.
import { api, notify, taskPath } from "../api.js";
import { isResting } from "../condition.js";
import { h } from "../dom.js";
import { toggle } from "../lists.js";
import { problems } from "../findings.js";
import { ask, callout, field, plural, taskLink } from "../parts.js";
import { cutoverReport, dropWarnings, purgeReport } from "./reports.js";

const CATCHES_UP = "The task is not running. It will catch up first: the changes that wait are written to its targets, and their steps run.";

function verdictOf(report, isOfSomeRows) {
  const verdicts = report.tables.map((table) => table.verdict);
  if (verdicts.includes("repaired")) return "Differences were found and repaired.";
  if (isOfSomeRows) return "The rows that were verified are right.";
  return verdicts.includes("not_comparable") ? "The tables that can be compared are right." : `The copy of ${report.task} is right.`;
}

export function taskCommands(name, task, openTab) {
  const path = taskPath(name);
  // By table, so that a condition that was refused need not be typed again.
  const conditions = new Map();

  const post = (what, query = {}) => api("POST", `${path}/${what}`, { query }).finally(task.load);

  /** Asks before a command that has to run the task, and says so if the task is not running. */
  function confirmRun(title, explanation, verb, { more = () => null, tone } = {}) {
    const body = () => [h("p", explanation), more(), isResting(task.value) && callout("warn", CATCHES_UP)];
    return ask(title, body, verb, tone);
  }

  /** Gives the condition, which may be empty, or null if the user has cancelled. */
  async function askForCondition(verb, table, explanation) {
    const oninput = (event) => conditions.set(table, event.target.value);
    const input = () => h("input.mono", { value: conditions.get(table) ?? "", placeholder: "id > 100", spellcheck: "false", oninput });
    const more = () => field("Condition", input(), "Leave it empty for every row.");
    return (await confirmRun(`${verb} ${table}?`, explanation, verb, { more })) ? (conditions.get(table) ?? "").trim() : null;
  }

  async function runVerification(query) {
    const report = await post("verify", query);
    if (location.hash.startsWith(taskLink(name))) openTab("verifications");
    if (!report.equal) return notify(`The copy of ${name} was not proved right. Verifications has the details.`, "bad");
    return verdictOf(report, Boolean(query.table));
  }

  async function verify() {
    const isAgreed = !isResting(task.value) || (await confirmRun(`Verify ${name}?`, "Every table is compared with the source.", "Catch up and verify"));
    return isAgreed ? runVerification({}) : null;
  }

  async function verifyRows(table) {
    const where = await askForCondition("Verify", table, "It is compared with the source. What differs is listed, and not mended.");
    return where === null ? null : runVerification({ table, where });
  }

  /** Without a report, it goes through every table. */
  async function repair(report) {
    if (!(await confirmRun(`Repair ${name}?`, "The rows that differ from the source are written again, or deleted.", "Repair"))) return null;
    const tables = (report?.tables ?? []).filter((table) => table.verdict === "different").map((table) => table.table);
    return runVerification({ repair: true, table: [...new Set(tables)], where: report?.where ?? "" });
  }

  async function runReload(query, what) {
    const { targets } = await post("reload", query);
    const suspended = Object.values(targets).flatMap((target) => Object.values(target.tables)).find((table) => table.state === "suspended");
    return suspended ? notify(suspended.reason, "bad") : `Reloaded ${what}.`;
  }

  async function reloadRows(table) {
    const where = await askForCondition("Reload", table, "It is compared with the source, and what differs is written. It goes on streaming.");
    return where === null ? null : runReload({ table, where }, table);
  }

  async function reloadAll() {
    const explanation = "Every table is compared with the source, and what differs is written. If the log was lost, this accepts that gap.";
    return (await confirmRun(`Reload all of ${name}?`, explanation, "Reload")) ? runReload({ all: true }, "every table") : null;
  }

  async function check() {
    const findings = await post("check");
    if (!findings.problems.length) return "Ready.";
    ask(findings.ready ? "Ready, with warnings" : "Not ready", () => problems(findings));
    return null;
  }

  async function catchUp() {
    let origin = "";
    const oninput = (event) => (origin = event.target.value);
    const body = () => [
      h("p", "It runs until its targets have all that the source has committed, and then stops."),
      field("Start from", h("input.mono", { value: origin, oninput }), "A position, a time or now. Leave it empty to go on from where it stopped."),
      origin.trim() !== "" && callout("warn", "Nothing is loaded, and earlier changes are skipped: the targets must already hold the rows."),
    ];
    if (!(await ask(`Catch up ${name}?`, body, "Catch up"))) return null;
    await post("catch-up", { from: origin.trim() });
    return "Caught up.";
  }

  async function createTables() {
    if (!(await ask(`Create the tables of ${name}?`, () => h("p", "They are made on its targets, and no row is copied."), "Create"))) return null;
    return `Created ${plural((await post("schema")).length, "table")}.`;
  }

  async function cutOver() {
    const explanation = "Stop the application's writes to the source first. The targets are then made ready for it to write there.";
    if (!(await confirmRun(`Cut over ${name}?`, explanation, "Cut over"))) return null;
    const report = await post("cutover");
    ask(report.complete ? "Cut over" : "The cutover is not complete", () => cutoverReport(report));
    return null;
  }

  async function purge() {
    const plan = await api("GET", `${path}/purge`);
    if (!Object.keys(plan.targets).length) return "Nothing to purge.";
    const explanation = "This cannot be undone, and deletes a lake table's snapshots.";
    if (!(await confirmRun(`Purge ${name}?`, explanation, "Purge", { more: () => purgeReport(plan), tone: "danger" }))) return null;
    const report = await post("purge");
    const isObstructed = Object.values(report.targets).some(({ columns }) => columns.some((column) => column.obstacle));
    if (!isObstructed) return "Purged.";
    ask("Not all was purged", () => purgeReport(report));
    return null;
  }

  async function runDrop() {
    const warnings = dropWarnings(await post("drop"));
    if (warnings.length) await ask(`Dropped ${name}`, () => warnings);
  }

  async function drop() {
    const explanation = "Its slot, publication, triggers and position are removed, so it cannot go on from where it is. The targets' rows stay.";
    if (!(await ask(`Drop ${name}?`, () => h("p", explanation), "Drop", "danger"))) return null;
    await runDrop();
    return `Dropped ${name}.`;
  }

  async function remove() {
    let drops = true;
    const body = () => [
      h("p", "It is stopped and taken out of the fleet. The rows on its targets stay."),
      toggle("Also drop its slot, publication and triggers", drops, (checked) => (drops = checked)),
      !drops && callout("warn", "The source will go on keeping log for it, and may fill its disk."),
    ];
    if (!(await ask(`Remove ${name}?`, body, "Remove", "danger"))) return null;
    if (drops) {
      await post("stop");
      await runDrop();
    }
    await api("DELETE", path);
    location.hash = "#/";
    return `Removed ${name}.`;
  }

  const start = () => post("start");
  const stop = () => post("stop");

  return { confirmRun, start, stop, check, verify, verifyRows, repair, reloadRows, reloadAll, catchUp, createTables, cutOver, purge, drop, remove };
}
