// Numbers and names as they are written.

const FONT = "system-ui, -apple-system, 'Segoe UI', Roboto, sans-serif";
const unique = (values) => [...new Set(values)];
const mean = (values) => values.reduce((a, b) => a + b) / values.length;
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const digits = (value, count = 3) => Number(value.toPrecision(count));
const dashed = (place) => place.replace("-", "–");

// Python rounds an exact half to the even digit, and toFixed away from zero.
function fixed(value, decimals) {
  const scaled = value * 10 ** decimals,
    exact = Number.isInteger(value * 2 ** (decimals + 1));
  return (
    exact && Math.abs(scaled % 1) === 0.5 ? (2 * Math.round(scaled / 2)) / 10 ** decimals : value
  ).toFixed(decimals);
}

const signed = (value, decimals = 3) =>
  (value < 0 || Object.is(value, -0) ? "−" : "+") + fixed(Math.abs(value), decimals);

function withInterval([middle, low, high], text = (value) => fixed(value, 3)) {
  return low === null ? text(middle) : `${text(middle)} [${text(low)}, ${text(high)}]`;
}

const UNITS = {
  bytes: [
    [2 ** 30, "GiB"],
    [2 ** 20, "MiB"],
    [2 ** 10, "KiB"],
    [1, "B"],
  ],
  seconds: [
    [1, " s"],
    [1e-3, " ms"],
    [1e-6, " µs"],
  ],
  count: [
    [1e9, "B"],
    [1e6, "M"],
    [1e3, "k"],
    [1, ""],
  ],
};

function inUnit(value, unit) {
  const [size, suffix] =
    UNITS[unit].find(([least]) => Math.abs(value) >= least) ?? UNITS[unit].at(-1);
  return value ? digits(value / size) + suffix : "0";
}

const ruler = Object.assign(document.createElement("canvas").getContext("2d"), {
  font: `12px ${FONT}`,
});
const widthOf = (text, size = 12) => (ruler.measureText(text).width * size) / 12;

function shortened(text, room, size = 12) {
  const letters = [...text],
    half = Math.floor((letters.length * room) / widthOf(text, size) / 2) - 1;
  if (widthOf(text, size) <= room) return text;
  return `${letters.slice(0, Math.max(half, 1)).join("")}…${letters.slice(-Math.max(half, 1)).join("")}`;
}

function wrapped(text, room, size = 12) {
  const lines = [];
  for (const word of text.split(" ")) {
    if (lines.length && widthOf(`${lines.at(-1)} ${word}`, size) <= room)
      lines[lines.length - 1] += ` ${word}`;
    else lines.push(shortened(word, room, size));
  }
  return lines;
}
