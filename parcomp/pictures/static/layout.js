// A layered layout after Sugiyama: put nodes in rows, order each row, then line nodes up with their neighbours.

const GAP = 14;
// A longer edge gets no room of its own in the rows that it passes, which keeps the work linear in the edges.
const LONGEST_ROUTED = 12;

// Nodes come in topological order, each with a width, and get a row and an x. An edge gets the bends on its way.
function layOut(nodes, edges) {
  assignRows(nodes, edges);
  const rows = Array.from({ length: most(nodes.map((node) => node.row + 1)) }, () => []);
  const enter = (node) => (rows[node.row].push(Object.assign(node, { above: [], below: [] })), node);
  nodes.forEach(enter);
  for (const edge of edges) {
    const length = edge.to.row - edge.from.row;
    if (length > LONGEST_ROUTED) continue;
    edge.bends = Array.from({ length: length - 1 }, (_, i) => enter({ row: edge.from.row + i + 1, width: 0 }));
    [edge.from, ...edge.bends, edge.to].reduce((upper, lower) => {
      upper.below.push(lower);
      lower.above.push(upper);
      return lower;
    });
  }
  order(rows);
  align(rows);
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

const mean = (nodes, otherwise) => (nodes.length ? sum(nodes.map((node) => node.x)) / nodes.length : otherwise);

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
  for (const row of rows) pack(row, row.map(() => 0));
  for (let sweep = 0; sweep < 10; sweep++) {
    for (const row of sweep % 2 ? rows : [...rows].reverse()) {
      // The pull towards the middle keeps a long chain from drifting sideways.
      pack(row, row.map((node) => 0.92 * mean([...node.above, ...node.below], node.x)));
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
  row.forEach((node, i) => (node.x = shifts[i] + offsets[i]));
}
