// Plotly draws the lines and axes, and handles zooming. It would take seconds over 100,000
// rectangles, so those go on a canvas behind it. Names never reach Plotly, which reads markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const count = data.sizes.length;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const MARGIN = { l: 64, r: 12, t: 30, b: 42 };
const MAP_SHARE = 0.64;
const STACK_COLUMNS = 1500;
const PHASE_COLOURS = { forward: "#b9c6d3", backward: "#59636e", update: "#d1242f" };
const CONFIG = { responsive: true, displayModeBar: false, doubleClick: "reset", showTips: false };
// Steps of the golden angle keep neighbouring numbers far apart in hue.
const COLOURS = Array.from({ length: 34 }, (_, i) => `hsl(${210 + i * 137.5} 52% ${i % 2 ? 62 : 50}%)`);

const powerOf = (bytes) => Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);

function formatSize(bytes) {
  const power = powerOf(bytes);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

function line(name, colour, power, points, shape) {
  return {
    name,
    x: points.map(([time]) => time),
    y: points.map(([, bytes]) => bytes / 1024 ** power),
    mode: "lines",
    line: { color: colour, width: 1.5, shape },
    hovertemplate: `%{y:,.1f} ${UNITS[power]}`,
  };
}

function layout(settings) {
  return {
    margin: { ...MARGIN, autoexpand: false },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: "system-ui, sans-serif" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    hovermode: "x unified",
    ...settings,
  };
}

function drawRun() {
  const power = powerOf(Math.max(...data.samples.map((sample) => sample[3])));
  const column = (index) => data.samples.map((sample) => [sample[0], sample[index]]);
  const lines = [
    line("Process RSS", "#59636e", power, column(3), "linear"),
    line("Reserved", "#4e79a7", power, column(2), "linear"),
    line("Live", "#e6550d", power, column(1), "linear"),
  ];
  const axes = {
    xaxis: { title: { text: "Seconds" } },
    yaxis: { title: { text: UNITS[power] }, rangemode: "tozero" },
  };
  return Plotly.newPlot("run", lines, layout(axes), CONFIG);
}

function liveOverTime() {
  const changes = new Map();
  for (let i = 0; i < count; i++) {
    changes.set(data.lowers[i], (changes.get(data.lowers[i]) ?? 0) + data.sizes[i]);
    changes.set(data.uppers[i], (changes.get(data.uppers[i]) ?? 0) - data.sizes[i]);
  }
  let live = 0;
  return Array.from(Float64Array.from(changes.keys()).sort(), (time) => [time, (live += changes.get(time))]);
}

// Each category's live bytes, at the fullest moment of each of a limited number of columns.
function liveByCategory(end) {
  const events = [];
  for (let i = 0; i < count; i++) {
    events.push([data.lowers[i], data.categoryNumbers[i], data.sizes[i]], [data.uppers[i], data.categoryNumbers[i], -data.sizes[i]]);
  }
  events.sort((a, b) => a[0] - b[0]);
  const live = data.categories.map(() => 0);
  const columns = new Map();
  let total = 0;
  events.forEach(([time, category, change], i) => {
    live[category] += change;
    total += change;
    if (events[i + 1]?.[0] === time) return;
    const column = time === end ? -1 : Math.floor((time / end) * STACK_COLUMNS);
    if (total > (columns.get(column)?.total ?? -1)) columns.set(column, { time, total, live: [...live] });
  });
  return [...columns.values()];
}

function colourOf(category) {
  const swatch = document.body.appendChild(document.createElement("i"));
  swatch.className = `category-${category}`;
  const colour = getComputedStyle(swatch).backgroundColor;
  swatch.remove();
  return colour;
}

// A strip under the stack, with one trace for each phase so that the legend names it.
function phaseStrips(end) {
  return Object.entries(PHASE_COLOURS).flatMap(([name, color]) => {
    const x = data.phases.flatMap(([time, phase], i) => (phase === name ? [time, data.phases[i + 1]?.[0] ?? end, null] : []));
    const y = x.map((time) => (time === null ? null : 0));
    return x.length ? [{ name, x, y, yaxis: "y2", mode: "lines", line: { color, width: 10 }, hoverinfo: "skip" }] : [];
  });
}

function drawStack() {
  const end = data.uppers.reduce((a, b) => Math.max(a, b), 1);
  const columns = liveByCategory(end);
  const power = powerOf(Math.max(...columns.map((column) => column.total)));
  const areas = data.categories.flatMap((name, category) => {
    const points = columns.map((column) => [column.time, column.live[category]]);
    const area = { ...line(name, colourOf(category), power, points, "hv"), stackgroup: "live", fillcolor: colourOf(category) };
    return points.some(([, bytes]) => bytes) ? [{ ...area, line: { ...area.line, width: 0 }, showlegend: false }] : [];
  });
  const settings = {
    xaxis: { title: { text: "Allocations and frees" }, range: [0, end], anchor: "y2", showgrid: false },
    yaxis: { title: { text: UNITS[power] }, domain: [0.07, 1], rangemode: "tozero" },
    yaxis2: { domain: [0, 0.06], visible: false, fixedrange: true },
    shapes: [peakLine()],
    showlegend: true,
  };
  const strips = phaseStrips(end);
  if (!strips.length) settings.xaxis.anchor = "y";
  return Plotly.newPlot("stack", [...areas, ...strips], layout(settings), CONFIG);
}

function drawCurve() {
  const power = powerOf(data.curve[0][0]);
  const points = {
    x: data.curve.map(([budget]) => budget / 1024 ** power),
    y: data.curve.map(([, slowdown]) => slowdown),
    mode: "lines+markers",
    line: { color: "#e6550d" },
    hovertemplate: `%{x:,.1f} ${UNITS[power]}: %{y:.2f} times as long<extra></extra>`,
  };
  const axes = {
    xaxis: { title: { text: `Budget, ${UNITS[power]}` }, rangemode: "tozero" },
    yaxis: { title: { text: "Time of a step" } },
    hovermode: "closest",
  };
  return Plotly.newPlot("curve", [points], layout(axes), CONFIG);
}

function peakLine() {
  const time = data.peakTime + 0.5;
  return { type: "line", x0: time, x1: time, yref: "paper", y0: 0, y1: 1, line: { width: 1, dash: "dot" } };
}

const map = document.getElementById("map");
const canvas = document.getElementById("buffers");
const tip = document.getElementById("tip");
const mapPower = powerOf(data.arena);

// The map's place in pixels, and the times and offsets that it shows.
function view() {
  const plotHeight = map.clientHeight - MARGIN.t - MARGIN.b;
  const [first, last] = map.layout.xaxis.range;
  const [bottom, top] = map.layout.yaxis.range.map((value) => value * 1024 ** mapPower);
  const width = map.clientWidth - MARGIN.l - MARGIN.r;
  const height = plotHeight * MAP_SHARE;
  return { x: MARGIN.l, y: MARGIN.t + plotHeight - height, width, height, first, last, bottom, top };
}

function drawBuffers() {
  const { x, y, width, height, first, last, bottom, top } = view();
  Object.assign(canvas.style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  const across = canvas.width / (last - first);
  const up = canvas.height / (top - bottom);
  const hasOrigins = data.origins.length > 1;
  for (let i = 0; i < count; i++) {
    const left = Math.max((data.lowers[i] - first) * across, -1);
    const right = Math.min((data.uppers[i] - first) * across, canvas.width + 1);
    const upper = Math.max((top - data.offsets[i] - data.sizes[i]) * up, -1);
    const lower = Math.min((top - data.offsets[i]) * up, canvas.height + 1);
    if (right <= left || lower <= upper) continue;
    // A gap tells neighbours apart, where there is room for one.
    const extent = (pixels) => (pixels > 3 ? pixels - 1 : Math.max(pixels, 0.5));
    context.fillStyle = COLOURS[(hasOrigins ? data.originNumbers[i] : i) % COLOURS.length];
    context.fillRect(left, upper, extent(right - left), extent(lower - upper));
  }
}

function describe(i) {
  const when = data.ops.length
    ? `from ${data.ops[data.lowers[i]]} to ${data.ops[data.uppers[i] - 1]}`
    : `from time ${data.lowers[i]} to ${data.uppers[i]}`;
  const place = `${formatSize(data.sizes[i])} at offset ${data.offsets[i].toLocaleString("en")}`;
  const name = /^\d+$/.test(data.names[i]) ? `buffer ${data.names[i]}` : data.names[i];
  const labels = [data.categories[data.categoryNumbers[i]], data.modules[data.moduleNumbers[i]]];
  return [name, ...labels, data.origins[data.originNumbers[i]], place, when].filter(Boolean).join("\n");
}

function showTip(event) {
  const { x, y, width, height, first, last, bottom, top } = view();
  const frame = map.getBoundingClientRect();
  const [pointerX, pointerY] = [event.clientX - frame.left, event.clientY - frame.top];
  const time = first + ((pointerX - x) / width) * (last - first);
  const offset = top - ((pointerY - y) / height) * (top - bottom);
  const isInside = first <= time && time <= last && bottom <= offset && offset <= top;
  const found = data.sizes.findIndex(
    (size, i) =>
      data.lowers[i] <= time && time < data.uppers[i] && data.offsets[i] <= offset && offset < data.offsets[i] + size,
  );
  tip.hidden = !isInside || found < 0;
  if (tip.hidden) return;
  tip.textContent = describe(found);
  tip.style.left = "0";
  tip.style.left = `${Math.min(pointerX + 14, frame.width - tip.offsetWidth)}px`;
  tip.style.top = `${pointerY + 14}px`;
}

async function drawMap() {
  const live = liveOverTime();
  const end = live.at(-1)?.[0] ?? 1;
  const lines = [
    line("Live", "#e6550d", mapPower, live, "hv"),
    line("Planned arena", "#59a14f", mapPower, [[0, data.arena], [end, data.arena]], "linear"),
  ];
  if (data.reserved.length) {
    const reserved = [...data.reserved, [end, data.reserved.at(-1)[1]]];
    lines.push(line("Reserved, as recorded", "#4e79a7", mapPower, reserved, "hv"));
  }
  const unit = UNITS[mapPower];
  const height = Math.max(data.arena, 1) / 1024 ** mapPower;
  const settings = {
    xaxis: { title: { text: data.ops.length ? "Op" : "Time" }, range: [0, end], showgrid: false, zeroline: false },
    yaxis: { title: { text: `Offset, ${unit}` }, domain: [0, MAP_SHARE], range: [0, height], showgrid: false },
    yaxis2: { title: { text: unit }, domain: [MAP_SHARE + 0.05, 1], rangemode: "tozero", anchor: "x" },
    shapes: [peakLine()],
  };
  // Plotly leaves out a panel that has no trace, so the map gets one with nothing to see.
  const corners = { x: [0, end], y: [0, height], mode: "none", showlegend: false, hoverinfo: "skip" };
  await Plotly.newPlot(map, [corners, ...lines.map((each) => ({ ...each, yaxis: "y2" }))], layout(settings), CONFIG);
  drawBuffers();
  map.on("plotly_relayout", drawBuffers);
  map.addEventListener("mousemove", showTip);
  map.addEventListener("mouseleave", () => (tip.hidden = true));
}

const charts = { stack: drawStack, curve: drawCurve, run: drawRun, map: drawMap };
const drawn = Object.entries(charts).map(([id, draw]) => document.getElementById(id) && draw());
Promise.all(drawn).then(() => (document.body.dataset.drawn = "yes"));
