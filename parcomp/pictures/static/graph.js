// Draws a segment. Forward runs down the left and backward up the right, so saved values cross about level.

const PITCH = 64;
const MARGIN = 14;
const GUTTER = 56;
const SMALLEST_LEGIBLE = 0.55;

const lastPass = data.passes.at(-1);
const firstLayer = lastPass.segments.find((segment) => segment.layers) ?? lastPass.segments[0];
// A step, and not a segment, is what stays chosen: placement divides a layer into variants.
const shown = {
  pass: lastPass,
  step: firstLayer.steps[0],
  nodes: [],
  edges: [],
  chosen: null,
  width: 1,
  height: 1,
};
const camera = { x: 0, y: 0, scale: 1 };

const segmentIn = (pass) => pass.segments.find((segment) => segment.steps.includes(shown.step));
// The nodes and edges to draw. The readers of a hidden view read its source.
function connect(boxes) {
  const isSplit = boxes.some((box) => box.results.some((x) => x.layout !== "whole"));
  const isHidden = (box) => box.kind === "view" && !byId("views").checked && !box.results.some((x) => x.role);
  const nodes = boxes.map((box) => (isHidden(box) ? null : nodeOf(box, isSplit)));
  const origin = ([index, which]) => (nodes[index] ? [index, which] : origin(boxes[index].reads[0]));
  const edges = nodes.filter(Boolean).flatMap((to) => {
    const reads = new Map(to.box.reads.map(origin).reverse());
    return [...reads].map(([index, which]) => ({
      from: nodes[index],
      to,
      value: boxes[index].results[which],
    }));
  });
  return { nodes: nodes.filter(Boolean), edges };
}

// Gives each node its x and y, and returns the frames of the passes.
function arrange(nodes, edges) {
  const sides = ["forward", "backward"]
    .map((phase) => ({
      phase,
      nodes: nodes.filter((node) => node.box.phase === phase),
      edges: edges.filter((edge) => edge.from.box.phase === phase && edge.to.box.phase === phase),
    }))
    .filter((side) => side.nodes.length);
  for (const side of sides) Object.assign(side, layOut(side.nodes, side.edges));
  const height = (most(sides.map((side) => side.rows)) - 1) * PITCH;
  let left = 0;
  for (const side of sides) {
    const pitch = Math.min(height / Math.max(side.rows - 1, 1), 2 * PITCH);
    for (const node of [...side.nodes, ...side.edges.flatMap((edge) => edge.bends ?? [])]) {
      node.x += left + MARGIN;
      node.y = 54 + pitch * (side.phase === "forward" ? node.row : side.rows - 1 - node.row);
    }
    Object.assign(side, { left, width: Math.max(side.width, 100) + 2 * MARGIN, height: height + 90 });
    left += side.width + GUTTER;
  }
  Object.assign(shown, { width: Math.max(left - GUTTER, 1), height: Math.max(height + 90, 1) });
  return sides;
}

function drawGraph() {
  const segment = segmentIn(shown.pass);
  Object.assign(shown, connect(data.graphs[segment.graph]), { chosen: null });
  const drawing = document.createDocumentFragment();
  const sides = arrange(shown.nodes, shown.edges);
  for (const { phase, left, width, height } of sides) {
    drawing.append(svg("rect", { class: "side", x: left, width, height, rx: 6 }));
    drawing.append(
      svg(
        "text",
        { class: "heading", x: left + 10, y: 19 },
        phase === "forward" ? "forward ↓" : "backward ↑",
      ),
    );
  }
  for (const edge of shown.edges) {
    const isSaved = edge.from.box.phase !== edge.to.box.phase;
    edge.element = isSaved ? drawSaved(edge, sides[1].left - GUTTER / 2) : drawEdge(edge);
    drawing.append(edge.element);
  }
  for (const node of shown.nodes) drawing.append((node.element = drawNode(node)));
  byId("scene").replaceChildren(drawing);

  byId("segment").replaceChildren(
    ...shown.pass.segments.map(
      (x) => new Option(x.layers ? `${x.name}: ${x.layers}` : x.name, x.steps[0], false, x === segment),
    ),
  );
  data.passes.forEach((pass, i) => {
    const button = byId("passes").children[i];
    button.setAttribute("aria-pressed", pass === shown.pass);
    button.classList.toggle("same", changesNothing(pass));
  });
  choose(null);
  fit(SMALLEST_LEGIBLE);
}

function changesNothing(pass) {
  const before = data.passes[data.passes.indexOf(pass) - 1];
  return before !== undefined && segmentIn(before).graph === segmentIn(pass).graph;
}

function choose(node) {
  shown.chosen = node;
  for (const x of shown.nodes) x.element.classList.toggle("chosen", x === node);
  for (const x of shown.edges) x.element.classList.toggle("chosen", x.from === node || x.to === node);
  const segment = segmentIn(shown.pass);
  if (!node) return describePass(shown.pass, segment, changesNothing(shown.pass));
  const { box } = node;
  const calls = data.graphs[segment.graph].filter((x) => x.phase === box.phase && isWork(x));
  const isFinal = segment.graph === segmentIn(lastPass).graph && box.results.length;
  const line = isFinal ? lineOf(`${segment.name}_${box.phase}`, box.results[0].name) : -1;
  describeBox(box, calls.indexOf(box) + 1, line);
}

function look(x, y, scale) {
  Object.assign(camera, { x, y, scale });
  byId("scene").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

// Shows all of the graph, or its start where that would be smaller than `smallest`.
function fit(smallest) {
  const { width, height } = byId("drawing").getBoundingClientRect();
  const whole = Math.min((width - 24) / shown.width, (height - 24) / shown.height, 1.2);
  const scale = whole < smallest ? clamp((width - 24) / shown.width, smallest, 0.9) : whole;
  look(
    Math.max((width - shown.width * scale) / 2, 12),
    Math.max((height - shown.height * scale) / 2, 12),
    scale,
  );
}

function findNext(text) {
  const { nodes } = shown;
  const after = nodes.indexOf(shown.chosen) + 1;
  const words = ({ box }) => [box.operator, box.module, ...box.notes, ...box.results.map((x) => x.name)];
  const found = [...nodes.slice(after), ...nodes.slice(0, after)].find((node) =>
    words(node).some((word) => word.toLowerCase().includes(text.toLowerCase())),
  );
  choose(found ?? null);
  const { width, height } = byId("drawing").getBoundingClientRect();
  if (found) look(width / 2 - found.x, height / 2 - found.y, 1);
}

function startGraph() {
  for (const pass of data.passes) {
    const button = byId("passes").appendChild(html("button", {}, pass.name));
    button.addEventListener("click", () => ((shown.pass = pass), drawGraph()));
  }
  const results = data.graphs[firstLayer.graph].flatMap((box) => box.results);
  byId("colour").value = results.every((x) => x.layout === "whole") ? "placement" : "layout";
  byId("segment").addEventListener(
    "change",
    ({ target }) => ((shown.step = Number(target.value)), drawGraph()),
  );
  byId("views").addEventListener("change", drawGraph);
  byId("colour").addEventListener("change", drawGraph);
  byId("fit").addEventListener("click", () => fit(0));
  byId("find").addEventListener("keydown", ({ key, target }) => key === "Enter" && findNext(target.value));
  navigable(byId("drawing"), {
    pan: (dx, dy) => look(camera.x + dx, camera.y + dy, camera.scale),
    zoom: (wanted, x, y) => {
      const factor = Math.min(wanted, 4 / camera.scale);
      look(x - (x - camera.x) * factor, y - (y - camera.y) * factor, camera.scale * factor);
    },
    click: ({ target }) => choose(shown.nodes.find((node) => node.element.contains(target)) ?? null),
  });
  drawGraph();
}
