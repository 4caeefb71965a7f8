// Draws the streams and the memory of one call, over one time axis. Canvases keep thousands of tasks quick.

const LEFT = 84;
const RIGHT = 20;
const LANE = 36;
const AXIS = 24;
const TASK_COLOURS = { forward: "#0072b2", backward: "#56b4e9", communication: "#a9b2bd" };
const EXPOSED = "#d55e00";
const MEMORY_COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#f0e442", "#e69f00", "#cc79a7", "#a9b2bd"];

const end =
  most(
    data.bars.map((bar) => bar.stop),
    data.summary.call,
  ) || 1;
const period = { start: 0, length: end };

const memoryColour = (index) => MEMORY_COLOURS[index % MEMORY_COLOURS.length];
const plotWidth = () => byId("streams").clientWidth - LEFT - RIGHT;
const xOf = (time, width) => LEFT + ((time - period.start) / period.length) * width;
const timeAt = (x) => period.start + ((x - LEFT) / plotWidth()) * period.length;

function penFor(canvas) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
}

function write(pen, text, x, y, textAlign = "left", fillStyle = "#1c2430") {
  Object.assign(pen, { textAlign, fillStyle }).fillText(text, x, y);
}

function paint(pen, fillStyle, x, y, width, height) {
  Object.assign(pen, { fillStyle }).fillRect(x, y, width, height);
}

function stripes(pen) {
  const tile = html("canvas", { width: 6, height: 6 }).getContext("2d");
  paint(tile, EXPOSED, 0, 0, 6, 6);
  for (let i = 0; i < 6; i++) paint(tile, "#fff", i, 5 - i, 1, 1);
  return pen.createPattern(tile.canvas, "repeat");
}

// A round step that divides a length into at most `count` parts.
function tickOf(length, count) {
  const power = 10 ** Math.floor(Math.log10(length / count));
  return power * [1, 2, 5, 10].find((n) => n * power >= length / count);
}

function drawTimeAxis(pen, width, bottom) {
  const tick = tickOf(period.length, Math.max(width / 110, 1));
  for (let i = Math.ceil(period.start / tick); i * tick <= period.start + period.length; i++) {
    paint(pen, "#e6e9ee", xOf(i * tick, width), 0, 1, bottom + 4);
    write(pen, duration(i * tick, 8), xOf(i * tick, width), bottom + 14, "center", "#5d6774");
  }
}

function drawStreams() {
  byId("streams").style.height = `${data.streams.length * LANE + AXIS}px`;
  const [pen, width] = [penFor(byId("streams")), plotWidth()];
  const exposed = stripes(pen);
  drawTimeAxis(pen, width, data.streams.length * LANE);
  data.streams.forEach((stream, i) => write(pen, stream, LEFT - 10, (i + 0.5) * LANE, "right"));
  const extent = (start, stop) => [
    Math.max(xOf(start, width), LEFT),
    Math.min(xOf(stop, width), LEFT + width),
  ];
  const fill = (style, [left, right], lane) => {
    if (right > left) paint(pen, style, left, lane * LANE + 4, right - left - (right - left > 20), LANE - 8);
  };
  for (const bar of data.bars) {
    const [lane, [left, right]] = [data.streams.indexOf(bar.stream), extent(bar.start, bar.stop)];
    const kind = bar.stream.startsWith("compute") ? bar.phase : "communication";
    fill(TASK_COLOURS[kind], [left, right], lane);
    const waited = extent(Math.max(bar.start, bar.stop - bar.exposed), bar.stop);
    fill(waited[1] - waited[0] > 3 ? exposed : EXPOSED, waited, lane);
    const room = Math.min(waited[0], right) - left - 8;
    if (room > 30) {
      const name = [bar.name, bar.name.split(" ")[0]].find((x) => pen.measureText(x).width < room);
      write(pen, name ?? "", left + 4, (lane + 0.5) * LANE, "left", kind === "forward" ? "#fff" : "#1c2430");
    }
  }
}

// For each pixel, the highest level that holds at some time in it, so that no spike is lost.
function levelsByPixel(width) {
  const pixels = Array(Math.max(Math.floor(width), 0)).fill(null);
  data.levels.forEach((level, i) => {
    const [left, right] = [level.time, data.levels[i + 1]?.time ?? end].map(
      (time) => xOf(time, width) - LEFT,
    );
    for (let x = Math.max(Math.floor(left), 0); x <= Math.min(right, pixels.length - 1); x++) {
      if (!pixels[x] || sum(pixels[x].bytes) < sum(level.bytes)) pixels[x] = level;
    }
  });
  return pixels;
}

function drawMemory() {
  const [pen, width] = [penFor(byId("memory")), plotWidth()];
  const { peak, peakAt, budget } = data.summary;
  const bottom = byId("memory").clientHeight - AXIS - 6;
  // A budget far above the peak would flatten the plot.
  const top = 1.08 * Math.max(peak, budget < 4 * peak ? budget : 0, 1);
  const yOf = (bytes) => bottom * (1 - bytes / top);
  drawTimeAxis(pen, width, bottom);
  const unit = 1024 ** Math.floor(Math.log2(Math.max(top / 4, 1)) / 10);
  for (let bytes = 0; bytes < top * 0.98; bytes += unit * tickOf(top / unit, 8)) {
    paint(pen, "#e6e9ee", LEFT, yOf(bytes), width, 1);
    write(pen, amount(bytes), LEFT - 10, yOf(bytes), "right", "#5d6774");
  }
  const pixels = levelsByPixel(width);
  data.categories.forEach((category, i) => {
    const band = (level) => [yOf(sum(level.bytes.slice(0, i + 1))), yOf(sum(level.bytes.slice(0, i)))];
    pixels.forEach((level, x) => {
      const [upper, lower] = level ? band(level) : [0, 0];
      paint(pen, memoryColour(i), LEFT + x, upper, 1, lower - upper);
    });
    // The name goes inside its band, near the middle, wherever the band is thick all along the name.
    const length = Math.ceil(pen.measureText(category).width) + 8;
    const room = (x) => {
      const bands = pixels.slice(x, x + length).map((level) => (level ? band(level) : [0, 0]));
      return { x, upper: most(bands.map(([y]) => y)), lower: least(bands.map(([, y]) => y)) };
    };
    const places = [0.3, 0.4, 0.5, 0.2, 0.6, 0.7, 0.8, 0.9, 0.1].map((share) =>
      room(Math.floor(share * width)),
    );
    const place = places.find(({ upper, lower }) => lower - upper > 15);
    if (place)
      write(
        pen,
        category,
        LEFT + place.x + 4,
        (place.upper + place.lower) / 2,
        "left",
        i ? undefined : "#fff",
      );
  });
  if (budget < top) {
    for (let x = 0; x < width; x += 10) paint(pen, "#b3261e", LEFT + x, yOf(budget) - 1, 6, 2);
    write(pen, `budget ${amount(budget)}`, LEFT + 4, yOf(budget) - 10, "left", "#b3261e");
  }
  // The peak has no time here if the optimizer reaches it.
  const highest = data.levels.find((level) => sum(level.bytes) === peak);
  const x = highest ? xOf(highest.time, width) : LEFT + width;
  if (x >= LEFT && x <= LEFT + width) {
    const [words, isLate] = [`peak ${amount(peak)}, ${peakAt}`, x > LEFT + width * 0.6];
    const y = Math.min(yOf(peak), Math.abs(yOf(peak) - yOf(budget)) < 24 ? yOf(budget) : Infinity) - 10;
    write(pen, "▼", x, yOf(peak) - 5, "center");
    write(pen, words, x + (isLate ? -10 : 10), y, isLate ? "right" : "left");
  }
}

function drawCharts() {
  if (byId("time").hidden) return;
  drawStreams();
  drawMemory();
}

function showPeriod(start, wanted) {
  const length = clamp(wanted, end / 1e5, end);
  Object.assign(period, { start: clamp(start, 0, end - length), length });
  drawCharts();
}

function aboutTask(x, y) {
  const [time, stream] = [timeAt(x), data.streams[Math.floor(y / LANE)]];
  const bar = data.bars.find((bar) => bar.stream === stream && bar.start <= time && time <= bar.stop);
  if (!bar) return [];
  const exposed = bar.exposed ? [`Computation waits ${duration(bar.exposed)} for it.`] : [];
  return [
    bar.name,
    `${duration(bar.stop - bar.start)}, from ${duration(bar.start, 5)}`,
    ...bar.transfers,
    ...exposed,
  ];
}

function aboutMemory(x) {
  const level = levelsByPixel(plotWidth())[Math.floor(x - LEFT)];
  if (!level) return [];
  const parts = data.categories.map((category, i) => `${category}: ${amount(level.bytes[i])}`);
  return [`${amount(sum(level.bytes))} at ${duration(timeAt(x), 5)}`, ...parts.reverse()];
}

function startCharts() {
  const { atPeak, call, calls, optimizer } = data.summary;
  const swatch = (background, words) =>
    html("span", {}, html("i", { style: `background: ${background}` }), words);
  byId("stream-key").append(
    ...Object.entries(TASK_COLOURS).map(([kind, colour]) => swatch(colour, kind)),
    swatch(`repeating-linear-gradient(135deg, ${EXPOSED} 0 3px, #fff 3px 4px)`, "exposed: computation waits"),
  );
  byId("memory-key").append(
    ...data.categories.map((x, i) => swatch(memoryColour(i), `${x} ${amount(atPeak[x] ?? 0)}`)),
  );
  const step = `${calls} × ${duration(call)} of this call + ${duration(optimizer)} of optimizer`;
  byId("span").append(`A step is ${step}. Scroll to zoom.`);
  byId("whole-call").addEventListener("click", () => showPeriod(0, end));
  for (const [canvas, about] of [
    [byId("streams"), aboutTask],
    [byId("memory"), aboutMemory],
  ]) {
    navigable(canvas, {
      pan: (dx) => showPeriod(period.start - (dx / plotWidth()) * period.length, period.length),
      zoom: (factor, x) =>
        showPeriod(timeAt(x) - (timeAt(x) - period.start) / factor, period.length / factor),
    });
    canvas.addEventListener("pointerleave", () => (byId("tip").hidden = true));
    canvas.addEventListener("pointermove", (event) => {
      const lines = about(event.offsetX, event.offsetY);
      const tip = Object.assign(byId("tip"), { textContent: lines.join("\n"), hidden: !lines.length });
      tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 8)}px`;
      tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
    });
  }
  addEventListener("resize", drawCharts);
}
