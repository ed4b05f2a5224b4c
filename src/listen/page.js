// Draws page.json once a second. Whatever comes from a server enters the page as text, never as
// markup.

/**
 * @typedef {{ seconds: number, lag_seconds: number, events_read: number,
 *   events_nullified: number }} Sample
 * @typedef {{ name: string, bytes_copied: number, bytes_total: number, copied: boolean,
 *   changes_applied: number }} Table
 * @typedef {{ source_txn: number, target_txn: number, state: string, age_seconds: ?number,
 *   bytes: ?number }} Txn
 * @typedef {{ phase: string, waiting_for: ?string, tables_done: number, tables_total: number,
 *   rows_copied: number, rows_per_second: ?number, seconds_left: ?number }} Copy
 * @typedef {{ state: string, events_read: number, events_nullified: Record<string, number>,
 *   lag_seconds: number, done: number, total: number, last_error: ?string, blocked_by: ?string,
 *   open_txns: Txn[], copy: ?Copy }} Activity
 * @typedef {{ key: string, name: string, state: string, blocked_by: ?string,
 *   lag_seconds: ?number }} Database
 * @typedef {{ name: string, database: ?string, databases: Database[], ends: string[], now: Activity, history: Sample[], tables: Table[],
 *   table_count: number, remote: { lag_bytes: ?number, wal_retained_bytes: ?number,
 *   skipped: ?number, syncing: ?number } }} Data
 * @typedef {{ kind: string, points: [number, number][] }} Series
 */

const REFRESH_MS = 1000;
const TIMEOUT_MS = 5000;
const UNKNOWN = "–";

const whole = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;

/** @param {?number} count */
function bytes(count) {
  if (count === null) return UNKNOWN;
  const power = Math.min(4, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  const unit = ["B", "kB", "MB", "GB", "TB"][power];
  return `${(count / 1000 ** power).toFixed(power ? 1 : 0)} ${unit}`;
}

/** @param {?number} seconds */
function duration(seconds) {
  if (seconds === null) return UNKNOWN;
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${compact(seconds)} s`;
  return seconds < 7200 ? `${compact(seconds / 60)} min` : `${compact(seconds / 3600)} h`;
}

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} tag @param {...(Node | string)} children */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @param {string} tag @param {Record<string, string | number>} attributes */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.textContent = text;
  return made;
}

/** @param {number} share @param {string} kind */
function bar(share, kind) {
  const made = element("div");
  const percent = `${Math.round(Math.min(share, 1) * 100)}%`;
  Object.assign(made, { className: `bar ${kind}`, role: "img", ariaLabel: percent });
  made.style.setProperty("--share", percent);
  return made;
}

/**
 * Fills an element. Content that has not changed is left alone, so that it can be selected.
 * @param {string} id @param {...(Node | string)} content
 */
function show(id, ...content) {
  const place = byId(id);
  const draft = element("div", ...content);
  if (place.innerHTML !== draft.innerHTML) place.replaceChildren(...draft.childNodes);
}

/**
 * @param {string} id @param {string[]} headings @param {(Node | string)[][]} rows
 * @param {string} ifEmpty
 */
function showTable(id, headings, rows, ifEmpty) {
  /** @param {string} tag @param {(Node | string)[]} cells */
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  const table = element("table", row("th", headings), ...rows.map((cells) => row("td", cells)));
  show(id, rows.length ? table : Object.assign(element("span", ifEmpty), { className: "muted" }));
}

/**
 * Draws series over time. A point is an age in seconds and a value.
 * @param {string} id @param {Series[]} series
 * @param {number} least The vertical axis goes at least this high.
 */
function chart(id, series, least) {
  const svg = byId(id);
  const left = 40;
  const right = svg.clientWidth;
  const top = 6;
  const bottom = svg.clientHeight - 20;
  const all = series.flatMap(({ points }) => points);
  const oldest = Math.max(0, ...all.map(([age]) => age));
  const span = 60 * Math.min(10, Math.max(1, Math.round(oldest / 60)));
  const highest = Math.max(least, ...all.map(([, value]) => value));
  const unit = 10 ** Math.floor(Math.log10(highest));
  const ceiling = unit * ([1, 2, 3, 4, 6, 8].find((step) => step * unit >= highest) ?? 10);
  const x = (/** @type {number} */ age) => right - (age / span) * (right - left);
  const y = (/** @type {number} */ value) => bottom - (value / ceiling) * (bottom - top);
  svg.replaceChildren();
  for (const [index, anchor] of ["end", "middle", "start"].entries()) {
    const value = (ceiling * index) / 2;
    const age = (span * index) / 2;
    svg.append(
      shape("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
      shape("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
      shape("text", { x: x(age), y: bottom + 17, "text-anchor": anchor }, age ? `${duration(age)} ago` : "now"),
    );
  }
  for (const { kind, points } of series) {
    const shown = points.filter(([age]) => age <= span);
    if (!shown.length) continue;
    const line = shown.map(([age, value]) => `${x(age)},${y(value)}`).join(" ");
    svg.append(
      shape("polygon", {
        class: kind,
        points: `${x(shown[0][0])},${bottom} ${line} ${right},${bottom}`,
      }),
      shape("polyline", { class: kind, points: line }),
    );
  }
}

/** @param {Sample[]} history */
function drawCharts(history) {
  const latest = history.at(-1)?.seconds ?? 0;
  /** @param {"read" | "nullified"} kind @returns {Series} */
  const rate = (kind) => ({
    kind,
    points: history.slice(1).map((sample, index) => {
      const before = history[index];
      const events = sample[`events_${kind}`] - before[`events_${kind}`];
      return [latest - sample.seconds, events / (sample.seconds - before.seconds)];
    }),
  });
  chart(
    "lag",
    [
      {
        kind: "read",
        points: history.map((sample) => [latest - sample.seconds, sample.lag_seconds]),
      },
    ],
    0.1,
  );
  chart("throughput", [rate("read"), rate("nullified")], 10);
}

/** @param {string} state @param {string} label @param {?string} problem */
function drawState(state, label, problem) {
  byId("state").className = state;
  show("state", label);
  byId("problem").hidden = !problem;
  show("problem", problem ?? "");
}

/** @param {Table} table */
function firstCopy({ copied, bytes_copied, bytes_total }) {
  if (!copied && bytes_total) return bar(bytes_copied / bytes_total, "read");
  return copied ? bytes(bytes_copied) : UNKNOWN;
}

/** @param {Copy} copy @param {?number} walRetained */
function copyFigures(copy, walRetained) {
  return {
    "WAL retained": bytes(walRetained),
    Phase: copy.phase,
    "Tables done": copy.tables_total ? `${whole(copy.tables_done)} of ${whole(copy.tables_total)}` : UNKNOWN,
    "Rows a second": copy.rows_per_second === null ? UNKNOWN : compact(copy.rows_per_second),
    "Time left for the rows": duration(copy.seconds_left),
  };
}

/**
 * Lists a whole server's databases. The rest of the page is of the one that is shown.
 * @param {Database[]} databases @param {?string} shown
 */
function drawDatabases(databases, shown) {
  byId("server").hidden = !databases.length;
  const rows = databases.map(({ key, name, state, blocked_by, lag_seconds }) => [
    Object.assign(element("a", name), { href: `#${key}`, ariaCurrent: name === shown ? "page" : null }),
    Object.assign(element("span", state.replace("_", " ")), { className: state, title: blocked_by ?? "" }),
    duration(lag_seconds),
  ]);
  showTable("databases", ["Database", "State", "Lag"], rows, "");
}

/** @param {Data} data */
function draw({ name, database, databases, ends, now, remote, history, tables, table_count }) {
  const state = now.state.replace("_", " ");
  document.title = `${name}: ${state} · txferry`;
  show("name", database === null ? name : `${name} / ${database}`);
  drawDatabases(databases, database);
  show("ends", ends.join(" → "));
  const wait = now.copy?.waiting_for && `Waiting for the source's ${now.copy.waiting_for} to commit or roll back.`;
  drawState(now.state, state, wait ?? now.blocked_by ?? (now.last_error && `Last error: ${now.last_error}`));
  const working = now.total > 0 && ["copying", "catching_up"].includes(now.state);
  Object.assign(byId("work"), { hidden: !working, max: now.total || 1, value: now.done });

  const rules = Object.entries(now.events_nullified).sort(([, a], [, b]) => b - a);
  const nullified = rules.reduce((sum, [, events]) => sum + events, 0);
  const streamFigures = {
    "WAL behind": bytes(remote.lag_bytes),
    "WAL retained": bytes(remote.wal_retained_bytes),
    "Events read": compact(now.events_read),
    Nullified: now.events_read ? `${Math.round((100 * nullified) / now.events_read)}%` : UNKNOWN,
  };
  const figures = {
    Lag: duration(now.lag_seconds),
    ...(now.copy ? copyFigures(now.copy, remote.wal_retained_bytes) : streamFigures),
    ...(remote.syncing ? { "Objects syncing": whole(remote.syncing) } : {}),
    ...(remote.skipped ? { "Objects skipped": whole(remote.skipped) } : {}),
  };
  show(
    "figures",
    ...Object.entries(figures).map(([label, value]) => element("div", element("dt", label), element("dd", value))),
  );
  drawCharts(history);

  const ruleRows = rules.map(([rule, events]) => [rule, bar(events / nullified, "nullified"), whole(events)]);
  showTable("rules", ["Rule", "Share", "Events"], ruleRows, "Nothing has been nullified yet.");
  const txnRows = now.open_txns.map((txn) => [
    `${txn.source_txn}`,
    `${txn.target_txn}`,
    txn.state,
    duration(txn.age_seconds),
    bytes(txn.bytes),
  ]);
  showTable("transactions", ["Source", "Target", "State", "Age", "Size"], txnRows, "None is open on the target.");
  show("table-count", table_count > tables.length ? `the busiest ${tables.length} of ${whole(table_count)}` : "");
  const tableRows = tables.map((table) => [table.name, firstCopy(table), whole(table.changes_applied)]);
  showTable("tables", ["Table", "First copy", "Changes applied"], tableRows, "No table has been written to yet.");
}

async function refresh() {
  try {
    const key = location.hash.slice(1);
    const path = key ? `page.json/${encodeURIComponent(key)}` : "page.json";
    const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    draw(await response.json());
  } catch {
    document.title = "no answer · txferry";
    drawState("stopped", "no answer", "txferry does not answer. These figures are the last that it gave.");
  }
  setTimeout(refresh, REFRESH_MS);
}

refresh();
