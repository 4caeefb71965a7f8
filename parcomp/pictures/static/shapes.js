// How a box and an edge look.

const LETTER = 6.65;

const clipped = (text, length) =>
  text.length > length ? `${text.slice(0, length - 9)}…${text.slice(-8)}` : text;

function nodeOf(box, isSplit) {
  const [first] = box.results;
  const isSmall = box.kind === "weight";
  const names = box.results.map((x) => x.name).join(", ");
  const name = names.length > 24 && box.results[1] ? `${clipped(first.name, 21)}, …` : clipped(names, 24);
  const operator = isSmall || box.kind === "input" ? "" : `${name && " = "}${clipped(box.operator, 26)}`;
  const type = first && !isSmall ? `${clipped(first.type, 40)} ${amount(first.bytes)}` : "";
  const layout = box.results.find((x) => x.layout)?.layout ?? "";
  const placements = [...new Set(box.results.map((x) => x.placement).filter(Boolean))];
  const tags = [...(isSplit && layout ? [layout] : []), ...placements];
  const letters = Math.max(
    name.length + operator.length,
    type.length * 0.91,
    sum(tags.map((x) => x.length + 2)),
  );
  const width = letters * LETTER + (box.kind === "call" ? 14 : 26);
  return { box, name, operator, type, layout, placements, tags, width, height: isSmall ? 22 : 36 };
}

// From forward to backward. It passes under the boxes that are in its way, and changes level at `middle`.
function drawSaved({ from, to, value }, middle) {
  const isBlocked = (node, way) => node[way] && (node[way].width || isBlocked(node[way], way));
  const level = (node, way) => node.y + (isBlocked(node, way) ? 25 : 0);
  const [start, stop] = [from.x + from.width / 2, to.x - to.width / 2];
  const [leaving, arriving, reach] = [level(from, "right"), level(to, "left"), GUTTER / 2 + MARGIN];
  const d = [
    leaving === from.y ? `M${start} ${leaving}` : `M${start - 16} ${from.y}V${leaving - 7}q0 7 7 7`,
    `H${middle - reach}C${middle} ${leaving} ${middle} ${arriving} ${middle + reach} ${arriving}`,
    arriving === to.y ? `H${stop}` : `H${stop - 2}L${stop + 8} ${to.y + to.height / 2}`,
  ];
  return svg("path", { class: `edge saved ${value.placement}`, d: d.join("") });
}

function drawEdge(edge) {
  const { from, to } = edge;
  const way = Math.sign(to.y - from.y);
  // An edge meets a box on the side that faces its other end.
  const port = (node, other) => node.x + clamp((other.x - node.x) / 3 / node.width, -0.35, 0.35) * node.width;
  const bends = edge.bends ?? [];
  const points = [
    [port(from, bends[0] ?? to), from.y + (way * from.height) / 2],
    ...bends.flatMap((bend) => [
      [bend.x, bend.y - way * 16],
      [bend.x, bend.y + way * 16],
    ]),
    [port(to, bends.at(-1) ?? from), to.y - (way * to.height) / 2],
  ];
  const curves = points.slice(1).map(([x, y], i) => {
    const middle = (points[i][1] + y) / 2;
    return `C${points[i][0]} ${middle} ${x} ${middle - way * 3} ${x} ${y}`;
  });
  return svg("path", {
    class: edge.bends ? "edge" : "edge far",
    d: `M${points[0].join(" ")}${curves.join("")}`,
  });
}

function drawNode(node) {
  const { width: w, height: h, box } = node;
  const shape =
    box.kind === "collective"
      ? svg("path", { class: "shape", d: `M0 ${h / 2}L9 0H${w - 9}L${w} ${h / 2}L${w - 9} ${h}H9z` })
      : svg("rect", { class: "shape", width: w, height: h, rx: isWork(box) || box.kind === "view" ? 3 : 11 });
  let right = w - 6;
  const tags = [...node.tags].reverse().map((words) => {
    const width = words.length * 5.5 + 9;
    right -= width + 2;
    return svg(
      "g",
      { class: `tag ${classOf(words)}`, transform: `translate(${right} -8)` },
      svg("rect", { width, height: 12, rx: 6 }),
      svg("text", { x: width / 2, y: 9 }, words),
    );
  });
  const x = box.kind === "call" ? 7 : 13;
  const colour = byId("colour").value === "layout" ? classOf(node.layout) : (node.placements[0] ?? "");
  const transform = `translate(${node.x - w / 2} ${node.y - h / 2})`;
  return svg(
    "g",
    { class: `box ${box.kind} ${colour}`, transform },
    shape,
    svg("text", { x, y: 15.5 }, svg("tspan", { class: "name" }, node.name), node.operator),
    node.type && svg("text", { class: "type", x, y: 29 }, node.type),
    ...tags,
  );
}
