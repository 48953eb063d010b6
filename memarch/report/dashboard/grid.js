// Every cell of the layers that have a colour.

function drawMaps() {
  const { panel, measure, budget } = view,
    order = view.column.scores.map((score) => seriesOf(score));
  const shown = order.filter(
    (series) =>
      view.styles.has(series.label) &&
      !isPale(styleOf(series)) &&
      series.points.some(Array.isArray),
  );
  const cells = panel.cells
    .map((_, cell) => cell)
    .filter((cell) => shown.some((series) => series.points[cell]));
  if (cells.length < 2) return fill("maps");
  const values = measure
    ? shown.flatMap((series) => cells.map((cell) => pointOf(series, cell).value ?? 0))
    : [1];
  const low = Math.min(0, ...values),
    high = Math.max(...values, low) > low ? Math.max(...values) : low + 1;
  const text = (value) => (measure ? inUnit(digits(value, 2), measure.unit) : fixed(value, 2));
  const scale = { colours: RISING, low, high, ends: [low, (low + high) / 2, high].map(text) };
  const maps = shown.map((series) => ({
    title: legendName(series),
    style: styleOf(series),
    cell: (cell) => {
      const { value, flags, text: hint } = pointOf(series, cell),
        sign = (flag, mark) => (flags.includes(flag) ? mark : "");
      return {
        value,
        hint,
        text:
          value === null ? "–" : text(value) + sign("extrapolated", "*") + sign("seeds_lost", "!"),
      };
    },
  }));
  const texts = maps.flatMap((map) => cells.map((cell) => map.cell(cell).text));
  const caption = [
    ["*", "* is outside the training range."],
    ["!", "! lost seeds."],
    ["–", "– has no score."],
  ]
    .filter(([mark]) => texts.some((each) => each.includes(mark)))
    .map(([, meaning]) => meaning)
    .join(" ");
  const about = {
    title: `${capital(measureTitle())} in each cell`,
    subtitle: panel.sized && `B = ${budget.text}`,
    caption,
    file: [measure?.name ?? panel.scoreTitle, "cells", panel.sized && budget.text],
  };
  const widest = Math.max(...unique(texts).map((each) => widthOf(each, 11))) + 7;
  fill(
    "maps",
    heading("Every cell"),
    figure("cells", about, heatMaps(maps, cells, scale, byId("answer").clientWidth, widest)),
    note(
      caption,
      [...view.styles.values()].some(isPale) && ` Tick a ${panel.noun} that is missing to see it.`,
    ),
  );
}
