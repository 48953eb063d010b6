// A style of the chart description, drawn as SVG. Its lengths are in points.

const PIXELS = 1.6;
const INK = "#1b2129",
  MUTED = "#59636e",
  RULE = "#e4e8ec";

const corners = (count, turn, radius) =>
  Array.from({ length: count }, (_, i) => {
    const angle = 2 * Math.PI * (i / count + turn),
      length = Array.isArray(radius) ? radius[i % radius.length] : radius;
    return [length * Math.sin(angle), -length * Math.cos(angle)];
  });
const plus = (turn) =>
  [0, 1, 2, 3].flatMap((arm) =>
    [
      [-0.052, 1.1],
      [0.052, 1.1],
      [0.125, 0.5],
    ].map(([aside, length]) => corners(1, turn + arm / 4 + aside, length)[0]),
  );
const SHAPES = {
  square: corners(4, 1 / 8, 1.41),
  diamond: corners(4, 0, 1.41),
  pentagon: corners(5, 0, 1.1),
  "triangle-up": corners(3, 0, 1.25),
  "triangle-down": corners(3, 1 / 2, 1.25),
  "triangle-right": corners(3, 1 / 4, 1.25),
  "triangle-left": corners(3, 3 / 4, 1.25),
  cross: plus(0),
  x: plus(1 / 8),
  star: corners(10, 0, [1.25, 0.52]),
};

const pathThrough = (points) =>
  points.map(([x, y], i) => `${i ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");

function marker(style, x, y, hollow = false) {
  const radius = (style.size * PIXELS) / 2,
    shape = SHAPES[style.marker];
  const paint = { fill: hollow ? "#fff" : style.colour, stroke: style.colour, "stroke-width": 1.1 };
  if (!shape)
    return (
      style.marker && svg("circle", { cx: x.toFixed(1), cy: y.toFixed(1), r: radius, ...paint })
    );
  return svg("path", {
    d: `${pathThrough(shape.map(([dx, dy]) => [x + dx * radius, y + dy * radius]))}Z`,
    ...paint,
  });
}

function stroke(style, d) {
  const width = style.width * PIXELS,
    dashes = style.dash.map((length) => length * width).join(" ");
  return svg("path", {
    d,
    fill: "none",
    stroke: style.colour,
    "stroke-width": width,
    "stroke-dasharray": dashes || null,
  });
}

const sample = (style, x, y) => [stroke(style, `M${x} ${y}h26`), marker(style, x + 13, y)];
const swatch = (style) =>
  svg("svg", { class: "swatch", width: 26, height: 14, "aria-hidden": true }, sample(style, 0, 7));
const words = (x, y, text, attributes = {}) =>
  svg("text", { x: x.toFixed(1), y: y.toFixed(1), ...attributes }, text);
const picture = (width, height, ...children) =>
  svg(
    "svg",
    {
      width,
      height,
      viewBox: `0 0 ${width} ${height}`,
      "font-family": FONT,
      "font-size": 12,
      fill: INK,
    },
    children,
  );
