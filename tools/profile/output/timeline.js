// The map of ranks by steps, and the timeline with a row for each rank. Times are in ticks. Both
// are canvases, and the timeline draws only the rows and the times that are in sight.

const PHASE_COLOURS = ["#4c86d6", "#8b5cf6", "#d946a8", "#b8c0cc", "#e5484d", "#f2a53a"];
const BUSY_PHASES = 4; // Those before waiting and transfer.
const GUTTER = 72;

/** Sizes a canvas for the screen's pixels, and returns its context and its width in CSS pixels. */
function prepareCanvas(canvas, height) {
  const width = canvas.clientWidth;
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  pen.textBaseline = "middle";
  return [pen, width];
}

const themeColour = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** The index of the last of the sorted values that is at most `value`, or -1. */
function lastAtMost(values, value) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/** `describe` gives the text for a pointer's place, or nothing. */
function addTooltip(canvas, describe) {
  const tooltip = byId("tooltip");
  canvas.addEventListener("pointermove", (event) => {
    tooltip.textContent = describe(event) ?? "";
    tooltip.hidden = tooltip.textContent === "";
    const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 20);
    const top = Math.min(event.clientY + 14, innerHeight - tooltip.offsetHeight - 4);
    Object.assign(tooltip.style, { left: `${left}px`, top: `${top}px` });
  });
  canvas.addEventListener("pointerleave", () => (tooltip.hidden = true));
}

/** What the map can show: each has a title and a value for each rank and column. */
function measuresOf({ ranks, columns, phases }) {
  const sumOf = (first, last) =>
    ranks.map(({ cells }) =>
      columns.map((_, column) => {
        const at = column * phases.length;
        return cells.slice(at + first, at + last).reduce((sum, time) => sum + time);
      }));
  const busy = sumOf(0, BUSY_PHASES);
  const usual = columns.map((_, column) =>
    busy.map((row) => row[column]).sort((a, b) => a - b)[(ranks.length - 1) >> 1]);
  const excess = busy.map((row) => row.map((time, column) => Math.max(time - usual[column], 0)));
  const lengths = sumOf(0, phases.length);
  const largest = (values) => Math.max(...values.map((row) => Math.max(...row)));
  const parts = phases.map((title, phase) => ({ title, values: sumOf(phase, phase + 1) }));
  // The scale does not go below a quarter of a step, so that a healthy job's noise stays pale.
  return [
    { title: "busier than the median rank", values: excess },
    ...parts.filter(({ values }) => largest(values) > 0),
    { title: "length of the step", values: lengths },
  ].map((each) => ({ ...each, top: Math.max(largest(each.values), largest(lengths) / 4, 1) }));
}

function setUpMap(data, formatTicks, onPick) {
  const { ranks, columns } = data;
  const canvas = byId("map");
  const measures = measuresOf(data);
  const rowHeight = Math.min(18, Math.max(1, Math.floor(300 / ranks.length)));
  const height = rowHeight * ranks.length;
  const measure = () => measures[byId("measure").selectedIndex];
  const columnWidth = () => (canvas.clientWidth - GUTTER) / columns.length;

  function draw() {
    const [pen] = prepareCanvas(canvas, height + 20);
    const { values, top } = measure();
    const width = columnWidth();
    const gap = Math.min(width, rowHeight) > 6 ? 1 : 0;
    const fillCell = (rank, column) => {
      const left = Math.round(GUTTER + column * width);
      const right = Math.round(GUTTER + (column + 1) * width);
      pen.fillRect(left, rank * rowHeight, right - left - gap, rowHeight - gap);
    };
    pen.fillStyle = themeColour("--worse");
    values.forEach((row, rank) =>
      row.forEach((value, column) => {
        pen.globalAlpha = 0.05 + (0.95 * value) / top;
        fillCell(rank, column);
      }));
    pen.globalAlpha = 1;
    pen.fillStyle = themeColour("--faint");
    for (let rank = 0; rank < ranks.length; rank += rowHeight < 16 ? Math.ceil(32 / rowHeight) : 1) {
      pen.fillText(ranks[rank].name, 0, Math.max((rank + 0.5) * rowHeight, 7));
    }
    const labelWidth = pen.measureText(columns.at(-1)).width + 16;
    for (let column = 0; column < columns.length; column += Math.ceil(labelWidth / width)) {
      const left = GUTTER + column * width;
      if (column === 0 || left + labelWidth - 16 <= canvas.clientWidth) {
        pen.fillText(columns[column], left, height + 12);
      }
    }
    byId("scale").textContent = `Full colour is ${formatTicks(top)}.`;
  }

  /** Where rows are too thin to aim at, the darkest of those near the pointer. */
  function cellAt({ offsetX, offsetY }) {
    const under = Math.floor(offsetY / rowHeight);
    const column = Math.floor((offsetX - GUTTER) / columnWidth());
    if (!ranks[under] || !columns[column]) return undefined;
    const { values } = measure();
    const reach = Math.floor(3 / rowHeight);
    let rank = under;
    for (let near = under - reach; near <= under + reach; near++) {
      if (values[near]?.[column] > values[rank][column]) rank = near;
    }
    return { rank, column };
  }

  byId("measure").append(...measures.map(({ title }) => make("option", {}, title)));
  byId("measure").onchange = draw;
  canvas.onclick = (event) => cellAt(event) && onPick(cellAt(event));
  addTooltip(canvas, (event) => {
    const cell = cellAt(event);
    if (!cell) return undefined;
    const { title, values } = measure();
    const value = formatTicks(values[cell.rank][cell.column]);
    return `${ranks[cell.rank].name}, ${columns[cell.column]}\n${title}: ${value}`;
  });
  return draw;
}

/** Each run's start, and the end of the last. */
function edgesOf({ start, runs }) {
  const edges = new Float64Array(runs.length / 2 + 1).fill(start);
  for (let run = 1; run < edges.length; run++) edges[run] = edges[run - 1] + runs[2 * run - 2];
  return edges;
}

function setUpTracks(data, formatTicks) {
  const { ranks, labels, columns } = data;
  const [canvas, lanes] = [byId("tracks"), byId("lanes")];
  const rowHeight = ranks.length > 16 ? 16 : 28;
  const edges = ranks.map(edgesOf);
  const whole = Math.max(1, ...edges.map((each) => each.at(-1)));
  const labelOf = (rank, run) => labels[ranks[rank].runs[2 * run + 1]];
  let [begin, length] = [0, whole];
  let isDrawDue = false;
  const busyTimes = ranks.map(({ cells }) =>
    cells.reduce((sum, time, at) => sum + (at % data.phases.length < BUSY_PHASES ? time : 0), 0));
  let rankToShow = busyTimes.indexOf(Math.max(...busyTimes));

  const pixelsPerTick = () => (canvas.clientWidth - GUTTER) / length;
  const xOf = (time) => GUTTER + (time - begin) * pixelsPerTick();
  const timeAt = (x) => begin + (x - GUTTER) / pixelsPerTick();

  /** A pixel that has several runs takes the colour of the phase that fills most of it. */
  function drawRow(pen, rank, top, width) {
    const own = edges[rank];
    const scale = (width - GUTTER) / length;
    const shares = PHASE_COLOURS.map(() => 0);
    let painted = GUTTER + Math.max(0, Math.round((own[0] - begin) * scale));
    for (let run = Math.max(lastAtMost(own, begin), 0); run + 1 < own.length && painted < width; run++) {
      const { text, phase } = labelOf(rank, run);
      const right = Math.min(GUTTER + Math.round((own[run + 1] - begin) * scale), width);
      shares[phase] += own[run + 1] - own[run];
      if (right <= painted) continue;
      pen.fillStyle = PHASE_COLOURS[shares.indexOf(Math.max(...shares))];
      const isWide = right - painted > 40;
      pen.fillRect(painted, top + 1, right - painted - (isWide ? 0.5 : 0), rowHeight - 2);
      if (isWide) {
        const fits = Math.floor((right - painted - 8) / 6.5);
        pen.fillStyle = "#10151c";
        pen.fillText(text.length > fits ? `${text.slice(0, fits - 1)}…` : text, painted + 4,
                     top + rowHeight / 2 + 1, right - painted - 8);
      }
      shares.fill(0);
      painted = right;
    }
  }

  function drawAxis() {
    const [pen] = prepareCanvas(byId("axis"), 22);
    pen.fillStyle = themeColour("--faint");
    const starts = [ranks[0].start, ...ranks[0].columnEnds];
    let free = 0;
    columns.forEach((name, column) => {
      const x = Math.max(xOf(starts[column]), GUTTER);
      const end = xOf(starts[column + 1]);
      const needed = pen.measureText(name).width + 14;
      const isSliver = starts[column] < begin && end < GUTTER + needed;
      if (x < free || isSliver || x + needed > canvas.clientWidth) return;
      if (starts[column] >= begin) pen.fillRect(x, 6, 1, 16);
      pen.fillText(name, x + 4, 13);
      free = x + needed;
    });
  }

  function draw() {
    isDrawDue = false;
    byId("lanes-height").style.height = `${rowHeight * ranks.length}px`;
    if (rankToShow !== undefined) lanes.scrollTop = rankToShow * rowHeight - lanes.clientHeight / 2;
    rankToShow = undefined;
    const [pen, width] = prepareCanvas(canvas, lanes.clientHeight);
    const first = Math.floor(lanes.scrollTop / rowHeight);
    const last = Math.min(ranks.length, first + Math.ceil(lanes.clientHeight / rowHeight) + 1);
    const faint = themeColour("--faint");
    for (let rank = first; rank < last; rank++) {
      const top = rank * rowHeight - lanes.scrollTop;
      pen.fillStyle = faint;
      pen.fillText(ranks[rank].name, 0, top + rowHeight / 2);
      drawRow(pen, rank, top, width);
    }
    drawAxis();
    const merged = data.resolution > 0
      ? ` Activities under ${format(data.resolution / 1000, "us")} are merged; --steps shows more.` : "";
    byId("window").textContent = `Showing ${formatTicks(length)}, from ${formatTicks(begin)} into the run.${merged}`;
  }

  function requestDraw() {
    if (!isDrawDue) requestAnimationFrame(draw);
    isDrawDue = true;
  }

  function moveTo(newBegin, newLength) {
    length = Math.min(Math.max(newLength, 20), whole);
    begin = Math.min(Math.max(newBegin, 0), whole - length);
    requestDraw();
  }

  function zoom(factor, around = begin + length / 2) {
    const allowed = Math.max(factor, 20 / length);
    moveTo(around - (around - begin) * allowed, length * allowed);
  }

  /** The start and the length of these columns of the map, on all ranks. */
  function spanOf(first, last) {
    const start = Math.min(...ranks.map((each) => each.columnEnds[first - 1] ?? each.start));
    return [start, Math.max(...ranks.map((each) => each.columnEnds[last] - start), 20)];
  }

  function showCell({ rank, column }) {
    rankToShow = rank;
    moveTo(...spanOf(column, column));
  }

  byId("zoom-in").onclick = () => zoom(0.5);
  byId("zoom-out").onclick = () => zoom(2);
  byId("zoom-all").onclick = () => moveTo(0, whole);
  lanes.onscroll = requestDraw;
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 150), timeAt(event.offsetX));
  };
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) moveTo(begin - event.movementX / pixelsPerTick(), length);
  };
  addTooltip(canvas, ({ offsetX, offsetY }) => {
    const rank = Math.floor((offsetY + lanes.scrollTop) / rowHeight);
    const run = offsetX >= GUTTER && ranks[rank] ? lastAtMost(edges[rank], timeAt(offsetX)) : -1;
    if (run < 0 || run + 1 === edges[rank].length) return undefined;
    const step = columns[lastAtMost(ranks[rank].columnEnds, timeAt(offsetX)) + 1];
    const time = formatTicks(edges[rank][run + 1] - edges[rank][run]);
    return `${ranks[rank].name}, ${step}\n${labelOf(rank, run).text}: ${time}`;
  });
  // A long run opens on the steps around its longest, since the whole of it would be a blur.
  if (columns.length > 8) {
    const lengths = columns.map((_, column) => spanOf(column, column)[1]);
    const longest = lengths.indexOf(Math.max(...lengths));
    const first = Math.min(Math.max(longest - 2, 0), columns.length - 5);
    [begin, length] = spanOf(first, first + 4);
  }
  return { draw, showCell };
}

/** Returns the function that draws the map and the timeline, once they are in sight. */
function setUpTimeline(data) {
  const formatTicks = (ticks) => format((ticks * data.tick) / 1000, "us");
  const tracks = setUpTracks(data, formatTicks);
  const drawMap = setUpMap(data, formatTicks, tracks.showCell);
  const isUsed = (phase) =>
    data.ranks.some(({ cells }) => cells.some((time, at) => time > 0 && at % data.phases.length === phase));
  data.phases.forEach((name, phase) => {
    const swatch = make("i", { style: { background: PHASE_COLOURS[phase] } });
    if (isUsed(phase)) byId("phases").append(make("span", {}, swatch, name));
  });
  const draw = () => {
    if (byId("timeline").hidden) return;
    drawMap();
    tracks.draw();
  };
  addEventListener("resize", draw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  return draw;
}
