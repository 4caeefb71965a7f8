// The panel beside the graph: about the chosen box, or else about the pass.

const PASSES = {
  fold: "The traced model, cut at its layers' edges. Equal layers share one graph.",
  fuse: "Attention, norms, rotary and gates have become kernels.",
  partition: "Each value has a layout, with a collective wherever its reader needs another.",
  merge: "Sibling GEMMs are one, and residual adds have joined their GEMMs.",
  context: "Attention gets the other ranks' tokens, in exchange for heads or as gathered keys and values.",
  differentiate: "Backward has joined the graph. The lines that cross are the values that it needs.",
  place: "Each value that backward needs is kept, recomputed or offloaded.",
  overlap: "Backward is reordered, so that collectives run behind GEMMs.",
  reuse: "The calls as they run, with the names that generated code gives them.",
};

const classOf = (words) => words.split(" ")[0];
const chip = (words) => words && html("span", { class: `chip ${classOf(words)}` }, words);

function describePass(pass, segment, isSame) {
  const boxes = data.graphs[segment.graph];
  const calls = (phase) => boxes.filter((box) => box.phase === phase && isWork(box)).length;
  const made = boxes
    .filter((box) => box.phase === "forward" && box.kind !== "view")
    .flatMap((box) => box.results);
  const totals = ["keep", "recompute", "offload"].map((placement) => {
    const bytes = sum(made.filter((x) => x.placement === placement).map((x) => x.bytes));
    return bytes && html("p", {}, chip(placement), ` ${amount(bytes)} each run`);
  });
  byId("details").replaceChildren(
    html(
      "div",
      {},
      html("h2", {}, `${segment.name} after ${pass.name}`),
      html("p", {}, isSame ? "This pass changes nothing in this segment." : PASSES[pass.name]),
      html("p", {}, segment.layers),
      html("p", {}, `Calls: ${calls("forward")} in forward, ${calls("backward")} in backward`),
      ...totals,
    ),
  );
}

const isWork = (box) => box.kind === "call" || box.kind === "collective";

// `line` is the box's in generated code, or -1.
function describeBox(box, position, line) {
  const results = box.results.map((x) =>
    html(
      "div",
      { class: "result" },
      html("p", {}, html("code", {}, html("b", {}, x.name)), " ", chip(x.layout), " ", chip(x.placement)),
      html("p", {}, html("code", {}, x.type)),
      html("p", {}, `${x.shape.join(" × ") || "one number"}, ${amount(x.bytes)} on this rank`),
      html("p", {}, x.role),
    ),
  );
  const link = html("a", { href: "#code" }, "Show it in the generated code");
  link.addEventListener("click", () => (showTab("code"), showLine(line)));
  byId("details").replaceChildren(
    html(
      "div",
      {},
      html("h2", {}, box.operator),
      html("p", {}, isWork(box) && `Call ${position} of ${box.phase}`),
      html("p", {}, html("code", {}, box.module)),
      ...box.notes.map((note) => html("p", {}, note)),
      ...results,
      html("p", {}, html("code", {}, data.lines[box.line])),
      html("p", {}, line >= 0 && link),
    ),
  );
}
