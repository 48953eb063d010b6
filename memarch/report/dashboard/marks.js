// A style of the chart description, drawn as SVG. Its lengths are in points.

const PIXELS = 1.6;
const INK = "#1b2129", MUTED = "#59636e", RULE = "#e4e8ec";

const corners = (count, turn, radius) => Array.from({ length: count }, (_, i) => {
  const angle = 2 * Math.PI * (i / count + turn), length = Array.isArray(radius) ? radius[i % radius.length] : radius;
  return [length * Math.sin(angle), -length * Math.cos(angle)];
});
const plus = (turn) => [0, 1, 2, 3].flatMap((arm) =>
  [[-0.052, 1.1], [0.052, 1.1], [0.125, 0.5]].map(([aside, length]) => corners(1, turn + arm / 4 + aside, length)[0]));
const SHAPES = {
  square: corners(4, 1 / 8, 1.41), diamond: corners(4, 0, 1.41), pentagon: corners(5, 0, 1.1),
  "triangle-up": corners(3, 0, 1.25), "triangle-down": corners(3, 1 / 2, 1.25),
  "triangle-right": corners(3, 1 / 4, 1.25), "triangle-left": corners(3, 3 / 4, 1.25),
  cross: plus(0), x: plus(1 / 8), star: corners(10, 0, [1.25, 0.52]),
};

const pathThrough = (points) => points.map(([x, y], i) => `${i ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}`).join("");

function marker(style, x, y, hollow = false) {
  const radius = (style.size * PIXELS) / 2, shape = SHAPES[style.marker];
  const paint = { fill: hollow ? "#fff" : style.colour, stroke: style.colour, "stroke-width": 1.1 };
  if (!shape) return style.marker && svg("circle", { cx: x.toFixed(1), cy: y.toFixed(1), r: radius, ...paint });
  return svg("path", { d: `${pathThrough(shape.map(([dx, dy]) => [x + dx * radius, y + dy * radius]))}Z`, ...paint });
}

function stroke(style, d) {
  const width = style.width * PIXELS, dashes = style.dash.map((length) => length * width).join(" ");
  return svg("path", { d, fill: "none", stroke: style.colour, "stroke-width": width, "stroke-dasharray": dashes || null });
}

const sample = (style, x, y) => [stroke(style, `M${x} ${y}h26`), marker(style, x + 13, y)];
const swatch = (style) => svg("svg", { class: "swatch", width: 26, height: 14, "aria-hidden": true }, sample(style, 0, 7));
const words = (x, y, text, attributes = {}) => svg("text", { x: x.toFixed(1), y: y.toFixed(1), ...attributes }, text);
const picture = (width, height, ...children) =>
  svg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT, "font-size": 12, fill: INK }, children);

// Axes for values that the description has none for, such as costs. Like its own, they are linear in `place`.
function linearAxis(title, values, unit = "count", count = 5) {
  const low = values.reduce((a, b) => Math.min(a, b), 0), high = values.reduce((a, b) => Math.max(a, b), 0) || +!low;
  const rough = (high - low) / count, base = unit === "bytes" ? 2 : 10, power = base ** Math.floor(Math.log(rough) / Math.log(base));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough), ticks = [];
  for (let n = Math.ceil(low / step); n * step <= high + step / 1000; n++) ticks.push([n * step, inUnit(n * step, unit)]);
  const margin = 0.04 * (high - low);
  return { title, ticks, limits: [low - margin, high + margin], place: (value) => value };
}

function wideAxis(title, values, unit) {
  const [low, high] = [Math.min(...values), Math.max(...values)].map(Math.log2);
  if (!(high - low > 2 && Number.isFinite(low))) return linearAxis(title, values, unit);
  const margin = 0.06 * (high - low), limits = [low - margin, high + margin], round = [];
  const factors = unit === "bytes" || high - low > 9 ? [1] : [1, 2, 5], base = unit === "bytes" ? 2 : 10;
  for (let n = Math.floor(limits[0] / Math.log2(base)); base ** n < 2 ** limits[1]; n++) round.push(...factors.map((f) => f * base ** n));
  const ticks = round.map((value) => [Math.log2(value), inUnit(value, unit)]).filter(([at]) => at > limits[0] && at < limits[1]);
  return { title: `${title} (log scale)`, ticks, limits, place: Math.log2 };
}

const shareAxis = (title) =>
  ({ title, ticks: [0, 0.2, 0.4, 0.6, 0.8, 1].map((at) => [at, at.toFixed(1)]), limits: report.yLimits, place: (value) => value });
