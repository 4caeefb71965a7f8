// Lists the generated code, and finds a value's line in it.

const codeLines = data.code.trimEnd().split("\n");

function drawLine(line) {
  const at = line.search(/(^|\s)#/);
  const [code, comment] = at < 0 ? [line, ""] : [line.slice(0, at), line.slice(at)];
  // Splitting at a group puts what matched at the odd positions.
  const marked = (text, pattern, classOf) =>
    text.split(pattern).map((part, i) => (i % 2 ? html("span", { class: classOf(part) }, part) : part));
  const placements = { recomputed: "recompute", offloaded: "offload" };
  return html(
    "div",
    {},
    ...marked(code, /\b(def|return|for|in|del|with|import|from)\b/, () => "keyword"),
    html(
      "span",
      { class: "comment" },
      ...marked(comment, /\b(recomputed|offloaded)$/, (word) => placements[word]),
    ),
  );
}

function drawCode() {
  if (!byId("listing").children.length) for (const line of codeLines) byId("listing").append(drawLine(line));
}

// The line of a function that binds a name, or -1. A gradient that goes straight into its buffer has none.
function lineOf(functionName, name) {
  const start = codeLines.findIndex((line) => line.startsWith(`def ${functionName}(`));
  for (let i = start + 1; start >= 0 && codeLines[i]?.startsWith(" "); i++) {
    const [targets, value] = codeLines[i].split(" = ");
    if (value && targets.trim().split(/, ?/).includes(name)) return i;
  }
  return -1;
}

function showLine(index) {
  [...byId("listing").children].forEach((line, i) => line.classList.toggle("chosen", i === index));
  byId("listing").children[index].scrollIntoView({ block: "center", inline: "start" });
}
