// Axes for values that the description has none for, such as costs. Like its own, they are linear in `place`.

function linearAxis(title, values, unit = "count", count = 5) {
  const low = values.reduce((a, b) => Math.min(a, b), 0),
    high = values.reduce((a, b) => Math.max(a, b), 0) || +!low;
  const rough = (high - low) / count,
    base = unit === "bytes" ? 2 : 10,
    power = base ** Math.floor(Math.log(rough) / Math.log(base));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough),
    ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high + step / 1000; n++)
    ticks.push([n * step, inUnit(n * step, unit)]);
  const margin = 0.04 * (high - low);
  return { title, ticks, limits: [low - margin, high + margin], place: (value) => value };
}

function wideAxis(title, values, unit) {
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log2);
  if (!(high - low > 2 && Number.isFinite(low))) return linearAxis(title, values, unit);
  const margin = 0.06 * (high - low),
    limits = [low - margin, high + margin],
    round = [];
  const factors = unit === "bytes" || high - low > 9 ? [1] : [1, 2, 5],
    base = unit !== "bytes" ? 10 : high - low > 5 ? 4 : 2;
  for (let n = Math.floor(limits[0] / Math.log2(base)); base ** n < 2 ** limits[1]; n++)
    round.push(...factors.map((f) => f * base ** n));
  const ticks = round
    .map((value) => [Math.log2(value), inUnit(value, unit)])
    .filter(([at]) => at > limits[0] && at < limits[1]);
  return { title: `${title} (log scale)`, ticks, limits, place: Math.log2 };
}

// As in the description, it is broken if the layers with no budget would squeeze the others.
function brokenAxis(title, limited, free, unit) {
  const top = Math.max(...limited),
    far = free.filter((value) => value > top).sort((a, b) => a - b),
    near = [...limited, ...free.filter((value) => value <= top)];
  const skipped = Math.log2(far[0] / top);
  if (!(skipped > Math.log2(top / Math.min(...near)) + 1))
    return wideAxis(title, [...limited, ...free], unit);
  const axis = wideAxis(title, near, unit),
    [start, end] = axis.limits,
    room = (end - start) / 8;
  const beyond = (value) =>
    end + room * (1 + 2 * (Math.log(value / far[0]) / Math.log(far.at(-1) / far[0]) || 0));
  const ticks = unique([far[0], far.at(-1)]).map((value) => [beyond(value), inUnit(value, unit)]);
  return {
    ...axis,
    ticks: [...axis.ticks, ...ticks],
    limits: [start, beyond(far.at(-1)) + room / 2],
    place: (value) => (value > top ? beyond(value) : axis.place(value)),
    cut: end + room / 3,
    skipped,
  };
}

const shareAxis = (title) => ({
  title,
  ticks: [0, 0.2, 0.4, 0.6, 0.8, 1].map((at) => [at, at.toFixed(1)]),
  limits: report.yLimits,
  place: (value) => value,
});
