// What is shown. It follows from the address alone, so every view can be shared and reloaded.

const report = JSON.parse(byId("data").textContent);
let address, view;

function change(changes) {
  for (const [key, value] of Object.entries(changes)) {
    address.delete(key);
    for (const each of [value ?? []].flat()) address.append(key, each);
  }
  redraw();
  try {
    history.replaceState(null, "", `#${address}`);
  } catch {
    // A sandboxed frame, such as wandb's, may not change its address.
  }
}

// Whatever the address names that the report lacks falls back to the usual.
function named(key, items, nameOf, usual = items[0]) {
  return items.find((item) => nameOf(item) === address.get(key)) ?? usual;
}

function readView() {
  const problem = named("problem", report.problems, (each) => each.title);
  const task = named("task", problem.tasks, (each) => each.name),
    panel = report.panels[task.panel];
  const budget = named(
    "budget",
    problem.budgets,
    (each) => each.text,
    problem.budgets[problem.usualBudget],
  );
  const budgetIndex = problem.budgets.indexOf(budget),
    column = task.columns[budgetIndex];
  const everySeries = problem.tasks.flatMap((each) => report.panels[each.panel].series);
  const families = new Map(everySeries.map((series) => [series.label, series.family]));
  const chosen = unique(address.getAll("layer")).filter((label) => families.has(label));
  const held = panel.axes.map((axis, i) => {
    const position = axis.values.indexOf(address.get(`at.${axis.name}`));
    return position < 0 ? panel.held[i] : position;
  });
  const styles = stylesOf(panel, chosen);
  const measure = named("show", panel.measures, (each) => each.name, null);
  view = {
    problem,
    task,
    panel,
    budget,
    budgetIndex,
    column,
    families,
    chosen,
    held,
    styles,
    measure,
  };
}

// As in the figure: a chosen layer keeps its usual style, and a pale one takes the first that is free.
function stylesOf(panel, chosen) {
  const { palette, pale } = report.styles;
  const drawn = panel.styles.filter(([label]) => !chosen.length || chosen.includes(label));
  const free = chosen.length
    ? palette.filter((_, slot) => !drawn.some(([, own]) => own === slot))
    : [];
  return new Map(drawn.map(([label, slot]) => [label, palette[slot] ?? free.shift() ?? pale]));
}

const isPale = (style) => style === report.styles.pale;
const seriesOf = (score, task = view.task) => report.panels[task.panel].series[score.series];
const atBudget = (series) => series.budget === view.budget.bytes || series.budget === null;
const legendName = (series) => series.label + series.suffix;
const forCell = (values, cell) => values[values.length === 1 ? 0 : cell];

function styleOf(series) {
  const style = view.styles.get(series.label) ?? report.styles.pale;
  return series.unbounded && !isPale(style) ? { ...style, ...report.styles.star } : style;
}

function toggleLayer(label) {
  const others = view.chosen.filter((each) => each !== label);
  change({ layer: others.length < view.chosen.length ? others : [...others, label] });
}

function cellText(cell, panel = view.panel) {
  return panel.axes
    .map((axis, i) => `${axis.symbol} = ${axis.values[panel.cells[cell][i]]}`)
    .join(", ");
}

// One cell of one series, in the measure that is shown. With no value, `text` says why.
function pointOf(series, cell) {
  const point = series.points[cell],
    { measure, panel } = view;
  if (!Array.isArray(point))
    return { value: null, flags: [], text: point?.replaceAll("_", " ") ?? "not run" };
  const [middle, low, high, seeds, ...flags] = point;
  if (!measure)
    return { value: middle, low, high, seeds, flags, text: withInterval([middle, low, high]) };
  const value = forCell(series.measures[panel.measures.indexOf(measure)], cell);
  return {
    value,
    seeds,
    flags,
    text: value === null ? "not measured" : inUnit(value, measure.unit),
  };
}

// How far one score is ahead of another in the same column, as Python worked it out.
function leadOf(column, first, second) {
  const scored = column.scores.filter((score) => score.estimate);
  const [i, j] = [scored.indexOf(first), scored.indexOf(second)].sort((a, b) => a - b);
  if (i < 0 || i === j) return null;
  const [side, ...estimates] = column.leads[(i * (2 * scored.length - i - 1)) / 2 + j - i - 1];
  const turned = ([middle, low, high]) =>
    low === null
      ? [0 - middle, null, null]
      : middle || low || high
        ? [-middle, -high, -low]
        : [0, 0, 0];
  const [estimate, recall] = scored[i] === first ? estimates : estimates.map(turned);
  const seeds = first.bySeed
    .map(([seed]) => seed)
    .filter((seed) => second.bySeed.some(([other]) => other === seed));
  const tested = seeds.length > 1 && estimate[1] !== null;
  if (typeof side === "string") return { side: 0, doubt: side, estimate, recall, seeds, tested };
  return { side: scored[i] === first ? side : -side, estimate, recall, seeds, tested };
}

const leadNumber = (task) =>
  task.measure === "capacity" ? (log) => `×${fixed(Math.exp(log), 2)}` : (gap) => signed(gap);
const leadText = (lead, task = view.task) =>
  lead.estimate ? withInterval(lead.estimate, leadNumber(task)) : "no shared seed";
