// Draws the report's three charts. Canvases keep 100,000 tensors quick, and names reach the page
// only through textContent.
"use strict";

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const STACK = ["weight", "activation", "recomputed", "gradient", "scratch"]; // from the bottom up

const tensors = data.tensors.map(([name, type, use, size, offset, start, stop]) => (
  { name: data.words[name], type: data.words[type], use: data.uses[use], size, offset, start, stop }
));
const placed = tensors.filter((tensor) => tensor.offset !== null);
const starts = startTimes(data.nanoseconds);
const kept = data.kept && { starts: startTimes(data.kept.nanoseconds), bytes: data.kept.bytes };
const alive = Object.fromEntries(STACK.map((use) => [use, levels(use)]));
const total = data.kernels.map((_, at) => STACK.reduce((sum, use) => sum + alive[use][at], 0));
const whole = {
  time: [0, Math.max(starts.at(-1), kept ? kept.starts.at(-1) : 1)],
  offsets: [0, data.arena || 1],
};
let view = whole;

/** When each kernel starts, and last when the step ends. */
function startTimes(nanoseconds) {
  let time = 0;
  return [0, ...nanoseconds.map((spent) => (time += Math.max(spent, 1)))];
}

function levels(use) {
  const changes = new Float64Array(starts.length);
  for (const tensor of tensors.filter((tensor) => tensor.use === use)) {
    changes[tensor.start] += tensor.size;
    changes[tensor.stop] -= tensor.size;
  }
  let level = 0;
  return changes.map((change) => (level += change));
}

/** The kernel that runs at a time, or -1. */
function kernelAt(starts, time) {
  let low = 0, high = starts.length - 1;
  if (time < 0 || time >= starts[high]) return -1;
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (starts[middle] <= time) low = middle; else high = middle;
  }
  return low;
}

// Units and axes

const BYTES = [[2 ** 40, " TiB"], [2 ** 30, " GiB"], [2 ** 20, " MiB"], [2 ** 10, " KiB"], [1, " B"]];
const TIME = [[1e9, " s"], [1e6, " ms"], [1e3, " µs"], [1, " ns"]];
const PERCENT = [[0.01, "%"]];
const unitFor = (units, value) => units.find(([size]) => value >= size) || units.at(-1);

function format(units, value) {
  const [size, name] = unitFor(units, value);
  return (value / size).toFixed(size > 1 ? 1 : 0) + name;
}

/** About `count` round values in a range, each with its label. */
function ticks(units, [low, high], count) {
  const [size, name] = unitFor(units, high / 2);
  const rough = (high - low) / size / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const found = [];
  for (let n = Math.ceil(low / size / step); n * step * size <= high; n++) {
    found.push([n * step * size, n ? +(n * step).toPrecision(12) + name : "0"]);
  }
  return found;
}

/** A cleared canvas with axes, and the ways between its pixels and its values. */
class Plot {
  constructor(canvas, [xUnits, xRange], [yUnits, yRange], left = 72) {
    const { width, height } = canvas.getBoundingClientRect();
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px system-ui, sans-serif";
    Object.assign(this, { pen, xRange, yRange, left, right: width - 6, top: 22, bottom: height - 24 });
    for (const [value, label] of ticks(yUnits, yRange, 6)) {
      this.line([[left, this.y(value)], [this.right, this.y(value)]], "rule");
      this.text(label, left - 8, this.y(value) + 4, "right");
    }
    for (const [value, label] of ticks(xUnits, xRange, Math.max(width / 110, 2))) {
      const x = this.x(value);
      this.line([[x, this.bottom], [x, this.bottom + 4]], "padding");
      this.text(label, x, this.bottom + 18, x > this.right - 24 ? "right" : "center");
    }
    pen.beginPath();
    pen.rect(left, 0, this.right - left, this.bottom);
    pen.clip();
  }

  x(value) { return rescale(value, this.xRange, [this.left, this.right]); }
  y(value) { return rescale(value, this.yRange, [this.bottom, this.top]); }
  xValue(x) { return rescale(x, [this.left, this.right], this.xRange); }
  yValue(y) { return rescale(y, [this.bottom, this.top], this.yRange); }

  line(points, name, width = 1, dashes = []) {
    Object.assign(this.pen, { strokeStyle: colour(name), lineWidth: width, lineJoin: "round" });
    this.pen.setLineDash(dashes);
    this.pen.stroke(path(points));
  }

  area(points, name, opacity = 1) {
    if (!points.length) return;
    Object.assign(this.pen, { fillStyle: colour(name), globalAlpha: opacity });
    this.pen.fill(path([[points[0][0], this.bottom], ...points, [points.at(-1)[0], this.bottom]]));
    this.pen.globalAlpha = 1;
  }

  dot(x, y, name, radius) {
    this.pen.beginPath();
    this.pen.arc(x, y, radius, 0, 2 * Math.PI);
    this.pen.fillStyle = colour(name);
    this.pen.fill();
  }

  /** With a rim in the colour of the card, so that it can be read over anything. */
  text(words, x, y, textAlign = "left", name = "soft") {
    const style = { textAlign, fillStyle: colour(name), strokeStyle: colour("card"), lineWidth: 3 };
    Object.assign(this.pen, style).setLineDash([]);
    this.pen.strokeText(words, x, y);
    this.pen.fillText(words, x, y);
  }
}

function rescale(value, [from, to], [start, end]) {
  return start + ((value - from) / (to - from)) * (end - start);
}

function path(points) {
  const made = new Path2D();
  for (const [x, y] of points) made.lineTo(x, y);
  return made;
}

// The charts. Each returns its plot, and what to say about a point on it.

/** For each column of pixels, the kernel in it with the most alive: no spike is ever lost. */
function columns(plot, starts, bytes) {
  const found = [];
  for (let x = plot.left; x < plot.right; x++) {
    let best = kernelAt(starts, plot.xValue(x));
    if (best < 0) break;
    for (let at = best + 1; at < bytes.length && starts[at] < plot.xValue(x + 1); at++) {
      if (bytes[at] > bytes[best]) best = at;
    }
    found.push([x, best]);
  }
  return found;
}

function outline(plot, columns, level) {
  return columns.flatMap(([x, at]) => [[x, plot.y(level(at))], [x + 1, plot.y(level(at))]]);
}

function drawTimeline(canvas) {
  const highest = (kept ? kept.bytes : []).reduce((a, b) => Math.max(a, b), data.peak);
  const budget = data.budget <= 2 * highest ? data.budget : null; // or it would flatten the rest
  const plot = new Plot(canvas, [TIME, view.time], [BYTES, [0, 1.04 * Math.max(highest, budget, 1)]]);
  const label = (words, x, y, name) => (
    plot.text(words, x + (x < plot.right - 150 ? 6 : -6), y, x < plot.right - 150 ? "left" : "right", name)
  );
  if (kept) {
    const points = outline(plot, columns(plot, kept.starts, kept.bytes), (at) => kept.bytes[at]);
    plot.area(points, "padding", 0.3);
    plot.line(points, "padding", 1.5);
  }
  const shown = columns(plot, starts, total);
  for (let layers = STACK.length; layers > 0; layers--) {
    const level = (at) => STACK.slice(0, layers).reduce((sum, use) => sum + alive[use][at], 0);
    plot.area(outline(plot, shown, level), STACK[layers - 1]);
  }
  if (budget) {
    plot.line([[plot.left, plot.y(budget)], [plot.right, plot.y(budget)]], "budget", 1.5, [6, 4]);
    label(`budget ${format(BYTES, budget)}`, plot.right, plot.y(budget) - 6, "budget");
  }
  if (data.backward > 0 && data.backward < total.length) {
    const x = plot.x(starts[data.backward]);
    plot.line([[x, 4], [x, plot.bottom]], "soft", 1, [2, 3]);
    plot.text("forward", x - 7, 14, "right");
    plot.text("backward", x + 7, 14);
  }
  if (total.length) {
    const x = plot.x((starts[data.summit] + starts[data.summit + 1]) / 2), y = plot.y(total[data.summit]);
    plot.dot(x, y, "card", 5);
    plot.dot(x, y, "ink", 3.5);
    label("peak", x, y - 6, "ink");
  }
  const describe = (x) => {
    const [, at] = shown[Math.floor(x - plot.left)] || [];
    if (at === undefined) return null;
    const parts = STACK.filter((use) => alive[use][at]).reverse();
    return [
      data.words[data.kernels[at]] || "unnamed",
      `kernel ${at + 1} of ${total.length}, ${format(BYTES, total[at])} alive`,
      ...parts.map((use) => `${use}: ${format(BYTES, alive[use][at])}`),
    ];
  };
  return { plot, describe };
}

function drawArena(canvas) {
  const plot = new Plot(canvas, [TIME, view.time], [BYTES, view.offsets]);
  const { pen } = plot, wanted = $("find").value.toLowerCase();
  const colours = Object.fromEntries(STACK.map((use) => [use, colour(use)]));
  const boxes = [];
  for (const tensor of placed) {
    const left = plot.x(starts[tensor.start]), right = plot.x(starts[tensor.stop]);
    const top = Math.max(plot.y(tensor.offset + tensor.size), plot.top), bottom = plot.y(tensor.offset);
    if (right < plot.left || left > plot.right || top > plot.bottom || bottom < plot.top) continue;
    const found = tensor.name.toLowerCase().includes(wanted), least = wanted && found ? 2 : 0.4;
    const extent = (pixels) => Math.max(pixels > 3 ? pixels - 1 : pixels, least); // leaves a seam
    Object.assign(pen, { fillStyle: colours[tensor.use], globalAlpha: found ? 1 : 0.15 });
    pen.fillRect(left, top, extent(right - left), extent(bottom - top));
    boxes.push({ tensor, left, right, top, bottom });
  }
  Object.assign(pen, { globalAlpha: 1, fillStyle: "#fff", textAlign: "left", font: "11px system-ui, sans-serif" });
  for (const { tensor, left, right, top, bottom } of boxes) {
    const x = Math.max(left, plot.left) + 5;
    if (bottom - top > 13 && right - x > 30 && pen.measureText(tensor.name).width < right - x - 6) {
      pen.fillText(tensor.name, x, (top + bottom) / 2 + 3);
    }
  }
  for (const [start, stop, slices] of data.loops) {
    const left = Math.max(plot.x(starts[start]), plot.left), right = Math.min(plot.x(starts[stop]), plot.right);
    if (right - left < 3) continue;
    plot.line([[left + 1, 18], [left + 1, 11], [right - 1, 11], [right - 1, 18]], "soft");
    const words = right - left > 130 ? `one of ${slices} slices` : `×${slices}`;
    if (right - left > 30) plot.text(words, (left + right) / 2, 9, "center");
  }
  if (!placed.length) plot.text("This step needs no arena.", plot.left + 12, plot.top + 30);
  const describe = (x, y) => {
    const within = (slack) => boxes.find((box) => (
      x >= box.left - slack && x <= box.right + slack && y >= box.top - slack && y <= box.bottom + slack
    ));
    const { tensor } = within(0) || within(2) || {};
    return tensor && [
      tensor.name || "unnamed",
      `${tensor.use} ${tensor.type}`,
      `${format(BYTES, tensor.size)} at offset ${format(BYTES, tensor.offset)}`,
      `kernels ${tensor.start + 1} to ${tensor.stop}`,
    ];
  };
  return { plot, describe };
}

function drawCurve(canvas) {
  const times = data.settings.map(({ time }) => time);
  const low = Math.min(...times), high = Math.max(...times, 0.01), margin = (high - low) / 12;
  const peaks = [0, 1.06 * data.settings[0].peak || 1];
  const plot = new Plot(canvas, [BYTES, peaks], [PERCENT, [low - margin, high + margin]], 44);
  const points = data.settings.map(({ peak, time }) => [plot.x(peak), plot.y(time)]);
  plot.line(points, "padding", 2);
  const labelled = [];
  for (const setting of data.settings.toSorted((a, b) => b.chosen - a.chosen)) {
    const x = plot.x(setting.peak), y = plot.y(setting.time), flip = x > plot.right - 70;
    plot.dot(x, y, setting.chosen ? "activation" : "soft", setting.chosen ? 5.5 : 3.5);
    if (labelled.some(([a, b]) => Math.abs(a - x) < 64 && Math.abs(b - y) < 14)) continue;
    labelled.push([x, y]);
    plot.text(setting.label, x + (flip ? 4 : 6), y - 8, flip ? "right" : "left", setting.chosen ? "activation" : "soft");
  }
  const describe = (x, y) => {
    const near = data.settings[points.findIndex(([a, b]) => Math.hypot(a - x, b - y) < 9)];
    return near && [near.label, `${format(BYTES, near.peak)}, time ${(100 * near.time).toFixed(1)}% over keep`];
  };
  return { plot, describe };
}

// Pointing and zooming

const painters = { timeline: drawTimeline, arena: drawArena, curve: drawCurve };
const charts = {};
let drag = null;

function draw() {
  $("reset").hidden = view === whole;
  for (const [id, paint] of Object.entries(painters)) charts[id] = paint($(id));
}

function tell(lines, event) {
  const tip = $("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((textContent) => Object.assign(document.createElement("div"), { textContent })));
  const beside = (at, size, room) => `${Math.max(at + size + 20 < room ? at + 14 : at - size - 14, 0)}px`;
  tip.style.left = "0";
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
}

function position(id, event) {
  const { left, top } = $(id).getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/** What a drag covers, in pixels. A flat one, and any on the timeline, takes the whole height. */
function selection(event) {
  const { plot } = charts[drag.id], [x, y] = position(drag.id, event);
  const span = (a, b, low, high) => [Math.max(Math.min(a, b), low), Math.min(Math.max(a, b), high)];
  const tall = drag.id === "arena" && Math.abs(y - drag.y) > 12;
  return {
    across: span(drag.x, x, plot.left, plot.right),
    down: tall ? span(drag.y, y, plot.top, plot.bottom) : [plot.top, plot.bottom],
  };
}

for (const id of Object.keys(painters)) {
  $(id).onmousemove = (event) => tell(!drag && charts[id].describe(...position(id, event)), event);
  $(id).onmouseleave = () => tell(null);
}
for (const id of ["timeline", "arena"]) {
  $(id).onmousedown = (event) => {
    const [x, y] = position(id, event);
    drag = { id, x, y };
    event.preventDefault();
  };
  $(id).ondblclick = $("reset").onclick = () => { view = whole; draw(); };
}
onmousemove = (event) => {
  if (!drag) return;
  const { across: [left, right], down: [top, bottom] } = selection(event);
  const { pen } = (charts[drag.id] = painters[drag.id]($(drag.id))).plot;
  Object.assign(pen, { fillStyle: colour("ink"), globalAlpha: 0.15 });
  pen.fillRect(left, top, right - left, bottom - top);
};
onmouseup = (event) => {
  if (!drag) return;
  const { plot } = charts[drag.id], { across, down } = selection(event);
  const time = across.map((x) => plot.xValue(x));
  const offsets = drag.id === "arena" ? down.map((y) => plot.yValue(y)).reverse() : view.offsets;
  if (across[1] - across[0] > 4 && time[1] - time[0] > 1 && offsets[1] - offsets[0] > 1) view = { time, offsets };
  drag = null;
  draw();
};
onresize = $("find").oninput = matchMedia("(prefers-color-scheme: dark)").onchange = draw;

const keys = STACK.filter((use) => alive[use].some(Boolean)).map((use) => [use, use]);
for (const [words, name] of kept ? [...keys, ["with keep", "padding"]] : keys) {
  const key = $("legend").appendChild(document.createElement("span"));
  key.appendChild(document.createElement("i")).style.background = `var(--${name})`;
  key.append(words);
}
draw();
