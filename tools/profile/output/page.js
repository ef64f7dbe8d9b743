// Texts from traces reach the page only as text nodes and as titles, never as markup.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("report").textContent);
const PAGE = 200;
const BARS = 12;
const PARTS = [
  ["attention_us", "attention", "#7c3aed"],
  ["matmul_us", "matmul", "#1d63c4"],
  ["convolution_us", "convolution", "#0d9488"],
  ["other_compute_us", "other compute", "#8fb4e3"],
  ["exposed_communication_us", "exposed communication", "#ea7a1a"],
  ["free_us", "free", "#b8c0cc"],
];
let view;

function make(tag, properties = {}, ...children) {
  const { style, ...rest } = properties;
  const element = Object.assign(document.createElement(tag), rest);
  Object.assign(element.style, style);
  element.append(...children);
  return element;
}

function scaled(value, step, units) {
  let power = 0;
  while (Math.abs(value) >= step ** (power + 1) && power + 1 < units.length) power++;
  const digits = units[power] === "B" ? 0 : 2;
  return `${(value / step ** power).toFixed(digits)} ${units[power]}`;
}

function format(value, unit, isChange) {
  if (value === null) return "";
  if (unit === "text") return value;
  const sign = isChange && value > 0 ? "+" : "";
  if (unit === "us") return sign + scaled(value, 1000, ["µs", "ms", "s"]);
  if (unit === "bytes") return sign + scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
  if (unit === "share") return `${(100 * value).toFixed(0)}%`;
  if (unit === "count") return sign + value.toLocaleString("en");
  return unit === "GB/s" ? `${value.toFixed(value < 1 ? 4 : 2)} GB/s` : value.toFixed(2);
}

const find = (table, key) => table.columns.findIndex((column) => column.key === key);
const isChange = (column) => column.key.startsWith("difference");
const verdict = (value) => (value > 0 ? "worse" : value < 0 ? "better" : "");

function stackedChart(table) {
  const measure = (key, side) => table.rows.find((row) => row[0] === key)[find(table, side)];
  const sides = ["base", "comparison"];
  const longest = Math.max(...sides.map((side) => measure("total_us", side))) || 1;
  const parts = PARTS.filter(([key]) => sides.some((side) => measure(key, side) > 0));
  const bar = (side, [key, name, background]) =>
    make("div", {
      title: `${name}: ${format(measure(key, side), "us")}`,
      style: { background, width: `${(100 * measure(key, side)) / longest}%` },
    });
  const lines = sides.flatMap((side) => [
    make("div", { className: "label" }, side),
    make("div", { className: "track" }, ...parts.map((part) => bar(side, part))),
    make("div", { className: "value" }, format(measure("total_us", side), "us")),
  ]);
  const legend = parts.map(([, name, background]) =>
    make("span", {}, make("i", { style: { background } }), name));
  return [
    make("h2", {}, "Where the time went"),
    make("div", { className: "bars stacked" }, ...lines),
    make("div", { className: "legend" }, ...legend),
  ];
}

function labelOf(table, row) {
  if (table.key === "changes") return `rank ${row[0]}: ${row[find(table, "text")]}`;
  if (table.key === "links") return `rank ${row[0]} to rank ${row[1]}`;
  if (table.columns[0].key === "rank") return `rank ${row[0]}`;
  if (table.key === "bandwidth") return `${row[0]}, ${format(row[1], "bytes")} of ${row[2]}`;
  return table.columns[1].key === "shapes" ? `${row[0]} ${row[1]}` : row[0];
}

function barChart(table, rows) {
  const at = find(table, table.charted);
  const column = table.columns[at];
  const weight = table.key === "bandwidth" ? find(table, "total_us") : at;
  const heaviest = new Set(
    rows
      .filter((row) => row[at])
      .sort((a, b) => Math.abs(b[weight]) - Math.abs(a[weight]))
      .slice(0, BARS));
  const shown = table.rows.filter((row) => heaviest.has(row));
  if (shown.length === 0) return [];
  const low = Math.min(0, ...shown.map((row) => row[at]));
  const range = Math.max(0, ...shown.map((row) => row[at])) - low;
  const lines = shown.flatMap((row) => {
    const value = row[at];
    const style = {
      marginLeft: `${(100 * (Math.min(value, 0) - low)) / range}%`,
      width: `${(100 * Math.abs(value)) / range}%`,
    };
    const className = `bar ${isChange(column) ? verdict(value) : ""}`;
    return [
      make("div", { className: "label", title: labelOf(table, row) }, labelOf(table, row)),
      make("div", { className: "track" }, make("div", { className, style })),
      make("div", { className: "value" }, format(value, column.unit, isChange(column))),
    ];
  });
  const titles = {
    delay_us: "The delay that each caused",
    excess_us: "How much longer than the median rank each is busy in a step",
    algbw: "Algorithm bandwidth",
    stall_us: "How long messages stalled on each link",
  };
  return [
    make("h2", {}, titles[table.charted] ?? "Largest changes"),
    make("div", { className: "bars" }, ...lines),
  ];
}

/** The columns to show. A measure's key and unit only tell how to show the others. */
function columnsOf(table) {
  const isOfJob = report.timeline || table.key === "ranks";
  const isBlank = (value, unit) => value === null || (!value && unit !== "count" && isOfJob);
  const isHidden = ({ key, at, unit }) =>
    (table.key === "overall" && (key === "key" || key === "unit")) ||
    (table.key === "causes" && key === "rank") ||
    (table.rows.length > 0 && table.rows.every((row) => isBlank(row[at], unit)));
  return table.columns
    .map((column, at) => ({ ...column, at }))
    .filter((column) => !isHidden(column))
    .map((column, place, all) => {
      const isEdge = place > 0 && column.side !== all[place - 1].side;
      return { ...column, className: `${column.unit === "text" ? "text" : ""} ${isEdge ? "edge" : ""}` };
    });
}

function drawHead() {
  const sides = [];
  for (const { side, className } of view.columns) {
    if (sides.at(-1)?.textContent === side) sides.at(-1).colSpan++;
    else sides.push(make("th", { className, colSpan: 1 }, side));
  }
  const titles = view.columns.map((column) => {
    const onclick = () => {
      view.sign = view.sorted === column ? -view.sign : column.unit === "text" ? 1 : -1;
      view.sorted = column;
      titles.forEach((title) => (title.ariaSort = null));
      heading.ariaSort = view.sign > 0 ? "ascending" : "descending";
      drawRows();
    };
    const button = make("button", { type: "button", onclick }, column.title);
    const heading = make("th", { className: column.className, scope: "col" }, button);
    return heading;
  });
  const lines = sides.length > 1 ? [sides, titles] : [titles];
  byId("head").replaceChildren(...lines.map((cells) => make("tr", {}, ...cells)));
}

function cellOf(row, column) {
  const value = row[column.at];
  const isMeasure = view.table.key === "overall" && column.unit === "count";
  const unit = isMeasure ? row[find(view.table, "unit")] : column.unit;
  const className = `${column.className} ${isChange(column) ? verdict(value) : ""}`;
  return make("td", { className, title: value ?? "" }, format(value, unit, isChange(column)));
}

function drawRows() {
  const { table, columns, sorted, sign } = view;
  const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const named = columns.filter(({ unit, key }) => unit === "text" || key === "rank");
  const rows = table.rows.filter((row) => {
    const text = named.map(({ at }) => row[at] ?? "").join("\n").toLowerCase();
    return words.every((word) => text.includes(word));
  });
  if (sorted) {
    rows.sort(({ [sorted.at]: a }, { [sorted.at]: b }) =>
      a === null || b === null ? (a === null) - (b === null) : sign * ((a > b) - (a < b)));
  }
  const lines = rows.slice(0, view.shown).map((row) =>
    make("tr", {}, ...columns.map((column) => cellOf(row, column))));
  byId("rows").replaceChildren(...lines);
  byId("more").hidden = rows.length <= view.shown;
  const kept = table.size > table.rows.length
    ? `, which matter most of ${format(table.size, "count")}. The JSON has all.` : "";
  byId("count").textContent =
    `${format(rows.length, "count")} of ${format(table.rows.length, "count")} rows${kept}`;
  const chart = table.key === "overall" ? stackedChart(table) : table.charted ? barChart(table, rows) : [];
  byId("chart").replaceChildren(...chart);
}

function show() {
  const table = tabs.find(({ key }) => `#${key}` === location.hash) ?? tabs[0];
  for (const tab of byId("tabs").children) tab.ariaCurrent = String(tab.name === table.key);
  byId("timeline").hidden = table.key !== "timeline";
  byId("tables").hidden = table.key === "timeline";
  if (table.key === "timeline") return drawTimeline();
  view = { table, columns: columnsOf(table), shown: PAGE };
  byId("filter").value = "";
  byId("rows").dataset.key = table.key;
  drawHead();
  drawRows();
}

document.title = byId("title").textContent = report.title;
byId("findings").append(...report.findings.map((text) => make("p", {}, text)));
byId("warnings").append(...report.warnings.map((text) => make("li", {}, text)));
byId("traces").open = report.inputs.length <= 2;
for (const [role, path, profiler] of report.inputs) {
  byId("inputs").append(make("dt", {}, role), make("dd", {}, `${path} (${profiler})`));
}
const drawTimeline = report.timeline && setUpTimeline(report.timeline);
const tabs = report.timeline
  ? [{ key: "timeline", title: "Timeline" }, ...report.tables.filter((table) => table.size > 0)]
  : report.tables;
for (const { key, title } of tabs) {
  const onclick = () => (location.hash = key);
  byId("tabs").append(make("button", { type: "button", name: key, onclick }, title));
}
byId("filter").oninput = drawRows;
byId("more").onclick = () => {
  view.shown += 5 * PAGE;
  drawRows();
};
window.onhashchange = show;
show();
