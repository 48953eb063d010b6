// The scorecard's score against a cost at this budget, and against the bytes held at every budget.

function costPlot(id, cost, scores, width, acrossBudgets) {
  const { task, panel, budget } = view,
    capacity = task.measure === "capacity";
  const costed = scores.filter(
    (score) => score.estimate && score.costs[cost.name] && view.styles.has(seriesOf(score).label),
  );
  const spent = (score) => score.costs[cost.name][0];
  const costsOf = (free) =>
    costed.filter((score) => seriesOf(score).unbounded === free).map(spent);
  const x = brokenAxis(cost.title, costsOf(false), costsOf(true), cost.unit);
  const y = capacity
    ? linearAxis(
        "capacity, in facts",
        costed.map((score) => score.estimate[0]),
      )
    : shareAxis(`mean ${task.measure}`);
  const rising = [...costed].sort((a, b) => spent(a) - spent(b) || b.estimate[0] - a.estimate[0]),
    best = [];
  for (const score of rising.filter((each) => each.rank))
    if (!best.length || score.estimate[0] > best.at(-1).estimate[0]) best.push(score);
  const lines = [...Map.groupBy(rising, (score) => legendName(seriesOf(score)))].map(
    ([name, own]) => {
      const series = seriesOf(own[0]),
        style = styleOf(series);
      const points = own.map((score) => {
        const [middle, low, high] = score.estimate,
          named = !acrossBudgets && (!isPale(style) || best.includes(score));
        return {
          x: x.place(spent(score)),
          y: middle,
          low,
          high: high && Math.min(high, y.limits[1]),
          label: named && name,
        };
      });
      return { series, name, style, points, joined: own.length > 1 };
    },
  );
  const corner = (score, at = score) => [x.place(spent(at)), score.estimate[0]];
  const steps = best.flatMap((score, i) => [
    corner(score),
    best[i + 1] ? corner(score, best[i + 1]) : [x.limits[1], score.estimate[0]],
  ]);
  const guides =
    acrossBudgets || !best.length
      ? []
      : [
          {
            name: "the best at this cost or less",
            style: report.controls.guess_stored.style,
            strokes: [steps],
          },
        ];
  const stops = rising.map((score) => {
    const series = seriesOf(score);
    const rows = () => [
      [styleOf(series), task.measure, [score.text, flagChips(series.flags)]],
      [null, cost.title, score.costs[cost.name][1]],
    ];
    return { x: x.place(spent(score)), y: score.estimate[0], title: series.name, rows };
  });
  const subtitle = panel.sized && (acrossBudgets ? "every budget" : `B = ${budget.text}`);
  const about = {
    title: `${capacity ? "Capacity" : `Mean ${task.measure}`} against ${cost.title}`,
    subtitle,
    caption: `Bars are 95% intervals. Costs: ${report.costNote}.`,
    legend: [...legendEntries(lines), ...guides.map(({ style, name }) => [style, name])],
    file: [task.measure, "by", cost.name, subtitle],
  };
  return { lines, node: plot(id, about, { width, x, y, lines, guides, stops }) };
}

function drawCosts() {
  const { task, column } = view,
    bytes = task.costs.find(({ name }) => name === "bytes");
  const costs = task.costs.filter(
    ({ name }) =>
      name !== "bytes" && column.scores.some((score) => score.estimate && score.costs[name]),
  );
  const cost = named(
    "cost",
    costs,
    (each) => each.name,
    costs.find(({ name }) => name === "write_flops") ?? costs[0],
  );
  const everyScore = [
    ...new Map(
      task.columns.flatMap((each) => each.scores).map((score) => [score.series, score]),
    ).values(),
  ];
  const plots = [
    cost && costPlot("frontier", cost, column.scores, plotWidth(2), false),
    bytes && costPlot("by-bytes", bytes, everyScore, plotWidth(2), true),
  ].filter(Boolean);
  if (!plots.length) return fill("costs");
  fill(
    "costs",
    heading(
      "Cost",
      costs.length > 1 &&
        choice(
          "cost-choice",
          "Cost",
          costs.map((each) => each.title),
          costs.indexOf(cost),
          (i) => change({ cost: costs[i].name }),
        ),
    ),
    layerLegend(
      "cost-name",
      plots.flatMap((each) => each.lines),
    ),
    html(
      "div",
      { class: "plots" },
      plots.map((each) => each.node),
    ),
    note(
      "Up and to the left is better. ",
      cost && "The dashed line is the best ranked score at each cost or less. ",
      `Costs: ${report.costNote}.`,
    ),
  );
}
