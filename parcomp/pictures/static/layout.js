// A layered layout after Sugiyama: put nodes in rows, order each row, then line up neighbours.

const GAP = 14;
// Past this many bends, the longest edges get no room of their own in the rows that they pass.
const MOST_BENDS = 8000;

// Nodes come in topological order with a width, and get a row and an x. An edge gets the bends on its way.
function layOut(nodes, edges) {
  assignRows(nodes, edges);
  const rows = Array.from({ length: most(nodes.map((node) => node.row + 1)) }, () => []);
  const enter = (node) => (rows[node.row].push(Object.assign(node, { above: [], below: [] })), node);
  nodes.forEach(enter);
  const passed = (edge) => edge.to.row - edge.from.row - 1;
  let bends = 0;
  for (const edge of [...edges].sort((a, b) => passed(a) - passed(b))) {
    if ((bends += passed(edge)) > MOST_BENDS) break;
    const bend = (_, i) => enter({ row: edge.from.row + i + 1, width: 0 });
    edge.bends = Array.from({ length: passed(edge) }, bend);
    [edge.from, ...edge.bends, edge.to].reduce((upper, lower) => {
      upper.below.push(lower);
      lower.above.push(upper);
      return lower;
    });
  }
  order(rows);
  align(rows);
  for (const edge of [...edges, ...edges]) straighten(edge.bends ?? []);
  const all = rows.flat();
  const left = least(all.map((node) => node.x - node.width / 2));
  for (const node of all) node.x -= left;
  return { rows: rows.length, width: most(all.map((node) => node.x + node.width / 2)) };
}

// As early as can be, but a weight or a recomputed value lies just before its first reader.
function assignRows(nodes, edges) {
  for (const node of nodes) Object.assign(node, { sources: [], readers: [] });
  for (const { from, to } of edges) {
    from.readers.push(to);
    to.sources.push(from);
  }
  for (const node of nodes) node.row = most(node.sources.map((source) => source.row + 1));
  for (const node of [...nodes].reverse()) {
    if (node.readers.length) node.row = least(node.readers.map((reader) => reader.row)) - 1;
  }
}

const mean = (nodes, otherwise) =>
  nodes.length ? sum(nodes.map((node) => node.x)) / nodes.length : otherwise;

// Sweeps down and up by barycentres, and keeps the order with the fewest crossings.
function order(rows) {
  const number = (row) => row.forEach((node, i) => (node.x = i - (row.length - 1) / 2));
  rows.forEach(number);
  let best = { crossings: Infinity };
  for (let sweep = 0; sweep < 12 && best.crossings; sweep++) {
    for (const row of sweep % 2 ? rows : [...rows].reverse()) {
      for (const node of row) node.key = mean(sweep % 2 ? node.above : node.below, node.x);
      number(row.sort((a, b) => a.key - b.key));
    }
    const crossings = sum(rows.map(crossingsBelow));
    if (crossings < best.crossings) best = { crossings, rows: rows.map((row) => [...row]) };
  }
  best.rows.forEach((row, i) => (rows[i] = row));
}

// The inversions among the edges' lower ends, as an insertion sort meets them.
function crossingsBelow(row) {
  const ends = row.flatMap((node) => node.below.map((lower) => lower.x).sort((a, b) => a - b));
  let count = 0;
  for (let i = 1; i < ends.length; i++) {
    for (let j = i; j && ends[j - 1] > ends[j]; j--, count++) [ends[j - 1], ends[j]] = [ends[j], ends[j - 1]];
  }
  return count;
}

function align(rows) {
  for (const row of rows)
    pack(
      row,
      row.map(() => 0),
    );
  for (let sweep = 0; sweep < 10; sweep++) {
    for (const row of sweep % 2 ? rows : [...rows].reverse()) {
      // The pull towards the middle keeps a long chain from drifting sideways.
      pack(
        row,
        row.map((node) => 0.92 * mean([...node.above, ...node.below], node.x)),
      );
    }
  }
}

// The positions nearest to those wanted that keep a row's order and gaps, by pooling adjacent violators.
function pack(row, wanted) {
  const offsets = [];
  const pools = [];
  row.forEach((node, i) => {
    offsets.push(i ? offsets[i - 1] + (row[i - 1].width + node.width) / 2 + GAP : 0);
    const pool = { total: wanted[i] - offsets[i], count: 1 };
    while (pools.length && pools.at(-1).total / pools.at(-1).count > pool.total / pool.count) {
      const { total, count } = pools.pop();
      Object.assign(pool, { total: pool.total + total, count: pool.count + count });
    }
    pools.push(pool);
  });
  const shifts = pools.flatMap(({ total, count }) => Array(count).fill(total / count));
  row.forEach((node, i) => {
    Object.assign(node, { x: shifts[i] + offsets[i], left: row[i - 1], right: row[i + 1] });
  });
}

// Gives one x to each longest run of an edge's bends that their rows leave room for.
function straighten(bends) {
  const runs = [];
  for (const bend of bends) {
    const low = bend.left ? bend.left.x + bend.left.width / 2 + GAP : -Infinity;
    const high = bend.right ? bend.right.x - bend.right.width / 2 - GAP : Infinity;
    const run = runs.at(-1);
    if (run && Math.max(low, run.low) <= Math.min(high, run.high)) {
      Object.assign(run, { low: Math.max(low, run.low), high: Math.min(high, run.high) }).bends.push(bend);
    } else {
      runs.push({ low, high, bends: [bend] });
    }
  }
  for (const run of runs) {
    const x = clamp(mean(run.bends), run.low, run.high);
    for (const bend of run.bends) bend.x = x;
  }
}
