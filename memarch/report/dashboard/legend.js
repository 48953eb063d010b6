// How layers are named: legends, the buttons that open their cards, and their flags.

const legendOf = (entries) =>
  html(
    "ul",
    { class: "legend" },
    entries.map(([style, name, button]) => html("li", {}, swatch(style), button ?? name)),
  );

// [style, name, series] for each line with a colour, and one entry for all the pale ones.
function legendEntries(lines) {
  const scored = lines.filter((line) => line.points.some((point) => point.y !== null));
  const lit = [
    ...new Map(
      scored
        .filter((line) => !isPale(line.style))
        .map((line) => [line.name, [line.style, line.name, line.series]]),
    ).values(),
  ];
  const pale = unique(
    scored.filter((line) => isPale(line.style)).map((line) => line.series.label),
  ).length;
  const order = ([, , series]) =>
    view.column.scores.findIndex(
      (score) => seriesOf(score) === series || seriesOf(score).label === series.label,
    ) >>> 0;
  return [
    ...lit.sort((a, b) => order(a) - order(b)),
    ...(pale ? [[report.styles.pale, counted(pale, "other")]] : []),
  ];
}

const layerLegend = (id, lines) =>
  legendOf(
    legendEntries(lines).map(([style, name, series], i) => [
      style,
      name,
      series && nameButton(`${id}-${i}`, series, name),
    ]),
  );

const flagMeanings = new Map(
  report.flags.map(([flag, mark, meaning]) => [flag, { mark, meaning }]),
);

function flagChips(flags) {
  return flags.map((flag) =>
    html(
      "abbr",
      {
        class: flag === "extrapolated" ? "flag mild" : "flag",
        title: flagMeanings.get(flag)?.meaning,
      },
      flagMeanings.get(flag)?.mark ?? flag,
    ),
  );
}

const nameButton = (id, series, text = series.label) =>
  html(
    "button",
    { id, class: "name", "aria-haspopup": "dialog", onclick: () => change({ card: series.label }) },
    text,
  );
