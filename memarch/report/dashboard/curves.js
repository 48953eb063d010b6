// The curves. They are the figure's own charts, for the values held here.

const measureTitle = () => view.measure?.title ?? view.panel.scoreTitle;
const drawnSeries = () => view.panel.series.filter((series) => view.styles.has(series.label));

function chartAlong(index) {
  const { panel, held, budget } = view,
    name = panel.along[index],
    againstBytes = index >= panel.axes.filter((axis) => axis.varied).length && panel.sized;
  const key = held.map((position, i) => (panel.axes[i].name === name ? "" : position));
  const chart =
    panel.charts[`${index}|${againstBytes ? "" : (budget.bytes ?? "")}|${key}`] ??
    panel.charts[`${index}||${key}`];
  if (!chart) return null;
  const lines = chart.lines.map(([owners, path, shift]) => {
    const points = panel.paths[path].map(([place, cell], i) => {
      const series = panel.series[forCell(owners, i)],
        point = pointOf(series, cell);
      return { ...point, series, cell, place, x: place + shift, y: point.value };
    });
    const { series } = points[0];
    return {
      series,
      points,
      style: styleOf(series),
      name: legendName(series),
      joined: panel.xAxes[chart.x].scale !== "names",
    };
  });
  return {
    ...chart,
    name,
    againstBytes,
    x: panel.xAxes[chart.x],
    lines: lines.filter((line) => view.styles.has(line.series.label)),
  };
}

function stopsOf({ lines, againstBytes, x: { cut, skipped } }, guides) {
  const marks = lines.flatMap((line) => line.points.map((point) => ({ ...point, line })));
  return unique(marks.map((mark) => mark.place))
    .sort((a, b) => a - b)
    .map((place) => {
      const here = marks
        .filter((mark) => mark.place === place)
        .sort((a, b) => (b.y ?? -Infinity) - (a.y ?? -Infinity));
      const power = place > cut ? place + skipped : place;
      const bytes =
        view.panel.sized && `B = ${againstBytes ? inUnit(2 ** power, "bytes") : view.budget.text}`;
      const rows = () => {
        const lit = here.filter((mark) => !isPale(mark.line.style)),
          listed = lit.length ? lit : here.slice(0, 10);
        const flagsOf = (mark) =>
          mark.flags.filter((flag) =>
            ["extrapolated", "seeds_lost", "seeds_disagree", "mostly_failed"].includes(flag),
          );
        const controls = guides.flatMap(({ style, name, strokes }) => {
          const own = strokes.find((points) => points[0][0] <= place && place <= points.at(-1)[0]);
          const value =
            own &&
            (own.find(([x]) => x === place) ??
              (own.length === 2 && own[0][1] === own[1][1] && own[0]));
          return value ? [[style, name, fixed(value[1], 3)]] : [];
        });
        return [
          ...listed.map((mark) => [
            mark.line.style,
            mark.line.name,
            [mark.text, flagChips(flagsOf(mark))],
          ]),
          ...(here.length > listed.length
            ? [
                [
                  report.styles.pale,
                  `${here.length - listed.length} others`,
                  "tick them to read them",
                ],
              ]
            : []),
          ...controls,
        ];
      };
      return { x: place, title: [cellText(here[0].cell), bytes].filter(Boolean).join(", "), rows };
    });
}

function guidesOf(chart) {
  if (view.measure || address.get("controls") === "off") return [];
  return chart.controls.map(([key, strokes]) => ({
    ...report.controls[key],
    name: report.controls[key].label,
    strokes,
  }));
}

// It explains only the marks that these lines have.
function captionOf(lines) {
  if (view.measure) return "";
  const has = (flag) => (point) =>
    point.y !== null && (flag === "unbounded" ? point.series.unbounded : point.flags.includes(flag));
  const meanings = Object.entries(report.markMeanings)
    .filter(([flag]) => lines.some((line) => line.points.some(has(flag))))
    .map(([, meaning]) => meaning);
  return [view.panel.caption, ...meanings].join(" ");
}

function curvePlot(chart, index, width, y) {
  const { panel, measure } = view,
    guides = guidesOf(chart),
    meaning = new Map(Object.entries(panel.guide.axes)).get(chart.name);
  const about = {
    title: capital(measureTitle()) + (chart.x.title && ` against ${chart.x.title}`),
    subtitle: chart.title,
    caption: captionOf(chart.lines),
    legend: [...legendEntries(chart.lines), ...guides.map(({ style, name }) => [style, name])],
    file: [measure?.name ?? panel.scoreTitle, "by", chart.name, chart.title.replace("Δ", "delay")],
  };
  const x = { ...chart.x, title: meaning ? `${chart.x.title}: ${meaning}` : chart.x.title };
  return plot(`curve-${index}`, about, {
    width,
    x,
    y,
    lines: chart.lines,
    guides,
    bounds: measure ? [] : chart.bounds,
    stops: stopsOf(chart, guides),
  });
}

function drawCurves() {
  const { panel, measure, held } = view,
    charts = panel.along.map((_, i) => chartAlong(i)).filter(Boolean);
  const lines = charts.flatMap((chart) => chart.lines),
    values = lines.flatMap((line) => line.points.map((point) => point.y ?? 0));
  const y = measure ? linearAxis(measure.title, values, measure.unit) : shareAxis(panel.scoreTitle);
  const controls = [
      ...new Map(charts.flatMap(guidesOf).map((guide) => [guide.name, guide])).values(),
    ],
    off = address.get("controls") === "off";
  const absent = unique(drawnSeries().map((series) => series.label)).filter(
    (label) =>
      !drawnSeries().some(
        (series) => series.label === label && atBudget(series) && series.points.some(Array.isArray),
      ),
  );
  fill(
    "curves",
    heading(
      "Curves",
      panel.measures.length > 0 &&
        choice(
          "show",
          "Show",
          [panel.scoreTitle, ...panel.measures.map((each) => each.title)],
          panel.measures.indexOf(measure) + 1,
          (i) => change({ show: panel.measures[i - 1]?.name }),
        ),
      panel.along.length > 1 &&
        panel.axes.map(
          (axis, i) =>
            axis.varied &&
            choice(`held-${i}`, `Hold ${axis.symbol} at`, axis.values, held[i], (at) =>
              change({ [`at.${axis.name}`]: axis.values[at] }),
            ),
        ),
      !measure &&
        charts.some((chart) => chart.controls.length) &&
        html(
          "label",
          { class: "choice" },
          html("input", {
            id: "controls",
            type: "checkbox",
            checked: !off,
            onchange: () => change({ controls: off ? null : "off" }),
          }),
          "Controls",
        ),
    ),
    layerLegend("curve-name", lines),
    html(
      "div",
      { class: "plots" },
      charts.map((chart, i) => curvePlot(chart, i, plotWidth(charts.length), y)),
    ),
    note(
      charts.length
        ? [
            charts.length > 1 &&
              "Each plot is one slice of the cells, so its order can differ from the ranking. ",
            `${captionOf(lines)} `,
            "Point at a plot, or focus it and use the arrow keys, to read its values. ",
          ]
        : "Nothing ran at these values. ",
      absent.length > 0 && `No score at this budget: ${absent.join(", ")}.`,
    ),
    controls.length > 0 &&
      html(
        "ul",
        { class: "note notes" },
        html("li", {}, "Controls are simple strategies on the same episodes, for scale."),
        controls.map(({ style, name, meaning }) =>
          html("li", {}, swatch(style), html("b", {}, ` ${name}`), `: ${meaning}.`),
        ),
      ),
  );
}
