// Drawing one plot.
//
// A line is {style, name, joined, bars, points}, and a point {x, y, low, high, flags, label}, in places.

const PLOT_HEIGHT = 310,
  GAP = 24;

function plotWidth(count, least = 340) {
  const room = byId("answer").clientWidth,
    fitting = Math.max(1, Math.floor((room + GAP) / (least + GAP)));
  const across = Math.min(Math.max(count, 2), fitting);
  return Math.floor((room - GAP * (across - 1)) / across);
}

function plot(id, about, { width, x, y, lines, guides = [], bounds = [], stops }) {
  const names = x.scale === "names",
    ticks = x.ticks.map(([place, text]) => [place, names ? shortened(text, 130, 11) : text]);
  const widest = Math.max(0, ...ticks.map(([, text]) => widthOf(text, 11)));
  const slanted = names && (widest + 6) * ticks.length > width - 70;
  const left = 26 + Math.max(20, ...y.ticks.map(([, text]) => widthOf(text, 11))),
    right = width - 12,
    top = 8,
    bottom = PLOT_HEIGHT - 44;
  const height = PLOT_HEIGHT + (slanted ? 0.7 * widest : 0);
  const scale =
    ([low, high], from, to) =>
    (place) =>
      from + ((place - low) / (high - low)) * (to - from);
  const across = scale(x.limits, left, right),
    up = scale(y.limits, bottom, top);
  const small = { "font-size": 11, fill: MUTED };
  let free = -Infinity;
  const xTick = ([place, text]) => {
    const at = across(place),
      half = slanted ? 5 : widthOf(text, 11) / 2,
      room = at - half > free + 2;
    if (room) free = at + half;
    const turn = slanted
      ? { "text-anchor": "end", transform: `rotate(-45 ${at} ${bottom + 12})` }
      : { "text-anchor": "middle" };
    return [
      svg("path", { d: `M${at} ${bottom}v4`, stroke: MUTED }),
      room && words(Math.min(at, width - half), bottom + 17, text, { ...small, ...turn }),
    ];
  };
  const drawing = picture(
    width,
    height,
    y.ticks.map(([place, text]) => [
      svg("path", { d: `M${left} ${up(place)}H${right}`, stroke: RULE }),
      words(left - 6, up(place) + 4, text, { ...small, "text-anchor": "end" }),
    ]),
    svg("path", { d: `M${left} ${bottom}H${right}`, stroke: MUTED }),
    ticks.map(xTick),
    words((left + right) / 2, height - 8, shortened(x.title, right - left), {
      "text-anchor": "middle",
    }),
    words(-(top + bottom) / 2, 11, shortened(y.title, bottom - top), {
      "text-anchor": "middle",
      transform: "rotate(-90)",
    }),
    guides.map(({ style, name, strokes }) =>
      svg(
        "g",
        { "data-guide": name },
        stroke(
          style,
          strokes.map((points) => pathThrough(points.map(([a, b]) => [across(a), up(b)]))).join(""),
        ),
      ),
    ),
    x.skipped > 0 &&
      svg(
        "g",
        { class: "break" },
        svg("path", { d: `M${across(x.cut)} 0V${bottom + 2}`, stroke: "#fff", "stroke-width": 5 }),
        svg("path", { d: `M${across(x.cut) - 5} ${bottom + 5}l4 -10m2 10l4 -10`, stroke: MUTED }),
      ),
    bounds.map(([place, text]) => [
      stroke(report.styles.bound, `M${across(place)} ${top}V${bottom}`),
      words(-(top + bottom) / 2, across(place) + 12, text, {
        ...small,
        fill: report.styles.bound.colour,
        "text-anchor": "middle",
        transform: "rotate(-90)",
      }),
    ]),
    [...lines]
      .sort((a, b) => isPale(b.style) - isPale(a.style))
      .map((line) => drawLine(line, across, up)),
    pointLabels(lines, guides, across, up, [left, top, width, bottom]),
    !lines.some((line) => line.points.some((point) => point.y !== null)) &&
      words((left + right) / 2, bottom / 2, "no results here", {
        fill: MUTED,
        "text-anchor": "middle",
      }),
  );
  const places = stops.map((stop) => ({
    ...stop,
    at: [across(stop.x), stop.y === undefined ? null : up(stop.y)],
  }));
  return figure(
    id,
    about,
    drawing,
    readable(`${id}-values`, about.title, drawing, places, [top, bottom]),
  );
}

function drawLine({ style, name, joined, bars, points }, across, up) {
  const scored = points.filter((point) => point.y !== null);
  const d = points
    .map((point, i) =>
      // a point with no score breaks the line
      point.y === null
        ? ""
        : `${i && points[i - 1].y !== null ? "L" : "M"}${across(point.x).toFixed(1)} ${up(point.y).toFixed(1)}`,
    )
    .join("");
  const intervals = scored
    .filter((point) => point.low != null && !isPale(style))
    .map((point) =>
      pathThrough([
        [across(point.x), up(point.low)],
        [across(point.x), up(point.high)],
      ]),
    );
  const mark = ({ x, y, colour, flags = [] }) => {
    if (bars) {
      const [from, to] = [across(x - bars / 2), across(x + bars / 2)],
        box = [
          [from, up(0)],
          [from, up(y)],
          [to, up(y)],
          [to, up(0)],
        ];
      return svg("path", {
        d: `${pathThrough(box)}Z`,
        fill: colour || style.colour,
        "fill-opacity": 0.6,
      });
    }
    const ring = { cx: across(x), cy: up(y), r: 8, fill: "none", stroke: style.colour };
    return [
      marker(
        isPale(style) && !joined ? { ...style, size: 3 } : style,
        across(x),
        up(y),
        flags.includes("extrapolated"),
      ),
      flags.includes("seeds_lost") && svg("circle", ring),
    ];
  };
  const marked = bars || !joined || scored.length <= (isPale(style) ? 1 : 24);
  return svg(
    "g",
    { "data-line": name },
    joined && stroke(style, d),
    intervals.length > 0 &&
      svg("path", {
        class: "interval",
        d: intervals.join(""),
        stroke: bars ? INK : style.colour,
        "stroke-width": 1.2,
      }),
    marked && scored.map(mark),
  );
}

// A label takes the first side of its point that is clear, and is left out if none is.
function pointLabels(lines, guides, across, up, [left, top, right, bottom]) {
  const points = lines.flatMap((line) => line.points).filter((point) => point.y !== null);
  const labelled = points.filter((point) => point.label);
  const taken = labelled.map((point) => [
    across(point.x) - 5,
    up(point.y) - 5,
    across(point.x) + 5,
    up(point.y) + 5,
  ]);
  // Their steps rise to the right.
  const steps = guides
    .flatMap((guide) => guide.strokes)
    .flatMap((path) =>
      path.slice(1).map(([x, y], i) => [across(path[i][0]), up(y), across(x), up(path[i][1])]),
    );
  const clearOf =
    (boxes) =>
    ([a, b, c, d]) =>
      boxes.every(([e, f, g, h]) => c < e || a > g || d < f || b > h);
  return labelled.map((point) => {
    const text = shortened(point.label, 150, 11),
      width = widthOf(text, 11),
      x = across(point.x),
      y = up(point.y);
    const sides = [
      [9, -6],
      [-9 - width, -6],
      [-width / 2, -20],
      [-width / 2, 8],
      [6, -18],
      [6, 6],
      [-6 - width, -18],
      [-6 - width, 6],
    ];
    const free = sides
      .map(([dx, dy]) => [x + dx, y + dy, x + dx + width, y + dy + 12])
      .filter(([a, b, c, d]) => a >= left && b >= top - 8 && c <= right && d <= bottom)
      .filter(clearOf(taken));
    const box = free.find(clearOf(steps)) ?? free[0];
    if (box) taken.push(box);
    const halo = { stroke: "#fff", "stroke-width": 3, "paint-order": "stroke" };
    return box && words(box[0], box[1] + 10, text, { "font-size": 11, ...halo });
  });
}
