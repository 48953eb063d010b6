// The notes, tables and charts that records add.

const valueText = (value) =>
  value === null
    ? "-"
    : typeof value === "number" && !Number.isInteger(value)
      ? digits(value, 4)
      : value;

// A line or a row that bears a layer's name follows the chosen layers and budget, and takes that layer's style.
function ownersOf(label) {
  const owners = view.panel.owners
    .find(([own]) => own === label)?.[1]
    .map((index) => view.panel.series[index]);
  return owners?.filter((series) => atBudget(series) && view.styles.has(series.label));
}

// The settings that a title repeats from the panel's are at the top of the page already.
const ownTitle = (title) =>
  title.replace(/ \((.*=.*)\)$/, (whole, settings) =>
    view.panel.title.includes(settings) ? "" : whole,
  );

function ownLabel(label) {
  const shared = view.panel.title.split(/,? /).filter((word) => word.includes("="));
  return ownersOf(label)
    ? label
        .split(" ")
        .filter((word) => !shared.includes(word))
        .join(" ")
    : label;
}

function extraLines(extra) {
  const { palette } = report.styles,
    kept = extra.lines.filter(({ label }) => ownersOf(label)?.length !== 0);
  const own = kept.map(({ label }) => ownersOf(label) && styleOf(ownersOf(label)[0]));
  const free = palette.filter(({ colour }) => !own.some((style) => style?.colour === colour));
  return kept.map(({ label, x, y, intervals, jobs }, i) => {
    const points = y
      .map((value, n) => ({
        x: x ? x[n] : n,
        y: value,
        interval: forCell(intervals, n),
        jobs: forCell(jobs, n),
      }))
      .filter((point) => !ownersOf(point.x) || view.styles.has(point.x))
      .map((point) => ({
        ...point,
        colour: kept.length === 1 && view.styles.get(point.x)?.colour,
      }));
    const earlier = own.slice(0, i).filter((style) => style?.colour === own[i]?.colour).length;
    const again = own[i] &&
      earlier &&
      !isPale(own[i]) && {
        ...own[i],
        dash: [earlier, earlier],
        marker: palette[(earlier + 4) % palette.length].marker,
      };
    return {
      name: ownLabel(label),
      points,
      style: again || (own[i] ?? free[earlier] ?? palette[i % palette.length]),
    };
  });
}

function extraPlot(extra, index, width) {
  const given = extraLines(extra),
    all = given.flatMap((line) => line.points),
    bars = extra.kind === "bar";
  if (!all.length) return null;
  const names = bars || all.some((point) => typeof point.x !== "number"),
    xs = unique(all.map((point) => point.x));
  const x = names
    ? {
        title: extra.x,
        scale: "names",
        ticks: xs.map((value, i) => [i, String(value)]),
        limits: [-0.5, xs.length - 0.5],
        place: (value) => xs.indexOf(value),
      }
    : linearAxis(extra.x, xs);
  if (!names && xs.length <= 10)
    x.ticks = xs.sort((a, b) => a - b).map((value) => [value, String(valueText(value))]);
  const heights = all.flatMap((point) => [point.y ?? 0, ...point.interval]),
    peaks = given.map((line) => Math.max(...line.points.map((point) => point.y ?? 0)));
  // On a linear scale one large line would flatten the others.
  const uneven = !bars && Math.max(...peaks) > 20 * Math.min(...peaks);
  const y = (uneven ? wideAxis : linearAxis)(extra.y, heights, "count");
  const slot = bars && 0.8 / crowd(given);
  const lines = given.map((line) => {
    const points = line.points.map((point) => {
      const beside = bars
        ? given.filter((other) => other.points.some((each) => each.x === point.x))
        : [line];
      const shift = bars ? (beside.indexOf(line) - (beside.length - 1) / 2) * slot : 0;
      return {
        ...point,
        at: point.x,
        x: x.place(point.x) + shift,
        value: point.y,
        y: point.y === null ? null : y.place(point.y),
        low: point.interval.map(y.place)[0],
        high: point.interval.map(y.place)[1],
      };
    });
    return {
      ...line,
      joined: !bars,
      bars: bars && 0.95 * slot,
      points: points.sort((a, b) => a.x - b.x),
    };
  });
  const row = (line, { value, interval, jobs }) => [
    line.style,
    line.name,
    `${valueText(value)}${interval.length ? ` [${interval.map(valueText).join(", ")}]` : ""}${jobs ? `, mean of ${jobs} jobs` : ""}`,
  ];
  const lit = lines.some((line) => !isPale(line.style))
    ? lines.filter((line) => !isPale(line.style))
    : lines;
  const stops = xs
    .map((at) => ({
      x: x.place(at),
      title: `${extra.x} ${at}`,
      rows: () =>
        lit.flatMap((line) =>
          line.points.filter((point) => point.at === at).map((point) => row(line, point)),
        ),
    }))
    .sort((a, b) => a.x - b.x);
  const legend = all.every((point) => point.colour)
    ? []
    : [
        ...lit.map(({ style, name }) => [style, name]),
        ...(lit.length < lines.length
          ? [[report.styles.pale, counted(lines.length - lit.length, "other")]]
          : []),
      ];
  const about = {
    title: ownTitle(extra.title),
    legend,
    caption: extra.text,
    file: [ownTitle(extra.title)],
  };
  return html(
    "article",
    { style: `width:${width}px` },
    plot(`extra-${index}`, about, { width, x, y, lines, stops }),
    legendOf(legend),
    note(extra.text),
  );
}

// The most lines that share one x.
const crowd = (lines) =>
  Math.max(
    ...[
      ...Map.groupBy(
        lines.flatMap((line) => line.points),
        (point) => point.x,
      ).values(),
    ].map((own) => own.length),
  );

function extraText({ title, text, columns, rows }) {
  const kept = rows?.filter((row) => row.length && ownersOf(row[0])?.length !== 0);
  if (kept?.length === 0) return null;
  const row = (tag, values) =>
    html(
      "tr",
      {},
      values.map(
        (value, i) => kept.some((own) => own[i] !== "") && html(tag, {}, valueText(value)),
      ),
    );
  return html(
    "article",
    { class: "whole" },
    html("h3", {}, ownTitle(title)),
    kept &&
      html(
        "div",
        { class: "scroll tall", tabindex: 0, role: "group", "aria-label": title },
        html(
          "table",
          {},
          html("thead", {}, row("th", columns)),
          html(
            "tbody",
            {},
            kept.map((values) => row("td", values.with(0, ownLabel(values[0])))),
          ),
        ),
      ),
    html("p", { class: kept ? "note" : null }, text),
  );
}

function drawExtras() {
  const { extras } = view.panel,
    width = plotWidth(extras.filter((extra) => extra.lines).length);
  const articles = [
    ...extras.map((extra, i) => extra.lines && extraPlot(extra, i, width)),
    ...extras.map((extra) => !extra.lines && extraText(extra)),
  ].filter(Boolean);
  fill(
    "extras",
    articles.length > 0 && [heading("Details"), html("div", { class: "plots" }, articles)],
  );
}
