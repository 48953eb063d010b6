// The cells in which two layers differ. There are too many pairs to send, so this repeats
// cell_p_values and discoveries of results/statistics.py, and a test holds the two equal.

// P(|T| > t) for Student's t with a whole number of degrees of freedom: Abramowitz and Stegun, 26.7.3 and 4.
function studentTails(t, freedom) {
  const angle = Math.atan(Math.abs(t) / Math.sqrt(freedom)),
    cosine = Math.cos(angle),
    odd = freedom % 2;
  let sum = 0;
  for (let power = odd, term = odd ? cosine : 1; power <= freedom - 2; power += 2) {
    sum += term;
    term *= (cosine ** 2 * (power + 1)) / (power + 2);
  }
  return 1 - (odd ? (2 / Math.PI) * (angle + Math.sin(angle) * sum) : Math.sin(angle) * sum);
}

// For each of the panel's shared cells: {first, second, p, clear, doubt}.
// A cell is clear only if it stays so, in the same direction, however failed replies count.
function cellDifferences(first, second, seeds) {
  const at = (series, end) => ({
    ...series,
    accuracies: series.extremes?.[end] ?? series.accuracies,
  });
  const others = [0, 1].map((end) => testedCells(at(first, end), at(second, 1 - end), seeds));
  const side = (cell) => (cell.clear ? Math.sign(cell.first - cell.second) : 0);
  return testedCells(first, second, seeds).map((cell, i) => {
    const doubt = others.some((other) => side(other[i]) !== side(cell));
    return { ...cell, clear: cell.clear && !doubt, doubt };
  });
}

function testedCells(first, second, seeds) {
  const tables = [first, second].map((series) =>
    seeds.map((seed) => new Map(series.accuracies).get(seed)),
  );
  const cells = tables[0][0].map((_, cell) => {
    const [a, b] = tables.map((table) => table.map((row) => row[cell])),
      gaps = a.map((value, i) => value - b[i]),
      gap = mean(gaps);
    if (seeds.length < 2) return { first: mean(a), second: mean(b), p: null };
    const queries = Math.min(forCell(first.queries, cell), forCell(second.queries, cell));
    const shares = [a, b].map((side) => (mean(side) * queries + 1) / (queries + 2));
    const sampling = (shares[0] * (1 - shares[0]) + shares[1] * (1 - shares[1])) / queries;
    const variance = Math.max(
      (mean(gaps.map((each) => (each - gap) ** 2)) * seeds.length) / (seeds.length - 1),
      sampling,
    );
    return {
      first: mean(a),
      second: mean(b),
      p: studentTails(gap / Math.sqrt(variance / seeds.length), seeds.length - 1),
    };
  });
  const rising = cells.map((cell) => cell.p).sort((a, b) => a - b);
  const most = rising.findLast((p, i) => p <= (0.05 * (i + 1)) / rising.length) ?? -1;
  return cells.map((cell) => ({ ...cell, clear: cell.p !== null && cell.p <= most }));
}
