// Heat maps of a panel's cells. All the maps of a picture share one scale and its colour bar.

const RISING = ["#f6f9fc", "#b5d3ea", "#4f97c9", "#0b3d73"];
const DIVERGING = ["#8c510a", "#dfc27d", "#f7f7f5", "#80cdc1", "#01665e"];
const ROW = 24;

function shade(colours, share) {
  const at = Math.max(0, Math.min(1, share)) * (colours.length - 1),
    from = Math.min(Math.floor(at), colours.length - 2);
  const channel = (colour, i) => parseInt(colour.slice(1 + 2 * i, 3 + 2 * i), 16);
  const rgb = [0, 1, 2].map((i) =>
    Math.round(
      channel(colours[from], i) * (1 - at + from) + channel(colours[from + 1], i) * (at - from),
    ),
  );
  return {
    fill: `rgb(${rgb})`,
    ink: 0.3 * rgb[0] + 0.59 * rgb[1] + 0.11 * rgb[2] < 128 ? "#fff" : INK,
  };
}

// The axis with the most values runs across, if it fits, and the others run down.
function gridOf(cells, cellWidth, room) {
  const { axes, cells: positions } = view.panel;
  const valuesOf = (i) => unique(cells.map((cell) => positions[cell][i])).sort((a, b) => a - b);
  const varied = axes
    .map((_, i) => i)
    .filter((i) => valuesOf(i).length > 1)
    .sort((a, b) => valuesOf(b).length - valuesOf(a).length);
  const layouts = [...varied, undefined].map((across) => {
    const down = varied.filter((i) => i !== across),
      columns = across === undefined ? [] : valuesOf(across);
    const rowOf = (cell) =>
      down.map((i) => `${axes[i].symbol} = ${axes[i].values[positions[cell][i]]}`).join(", ");
    const rows = unique(cells.map(rowOf)),
      headings = columns.map((position) => axes[across].values[position]);
    const left = Math.min(room / 2, Math.max(0, ...rows.map((row) => widthOf(row, 11) + 8)));
    const step = Math.max(
      cellWidth,
      ...headings.map((text) => Math.min(widthOf(text, 11) + 8, 110)),
    );
    const locate = (cell) => [
      Math.max(columns.indexOf(positions[cell][across]), 0),
      rows.indexOf(rowOf(cell)),
    ];
    return {
      rows,
      headings,
      title: axes[across]?.title ?? "",
      left,
      step,
      locate,
      width: left + step * Math.max(columns.length, 1),
    };
  });
  return layouts.find((layout) => layout.width <= room) ?? layouts.at(-1);
}

// A map is {title, style, cell}, and cell(n) gives {value, text, hint, strong}.
function heatMaps(maps, cells, scale, room, cellWidth) {
  const grid = gridOf(cells, cellWidth, room),
    { rows, left } = grid,
    count = Math.max(grid.headings.length, 1);
  const across = Math.min(maps.length, Math.floor((room + GAP) / (grid.width + GAP))) || 1;
  const step = Math.min(
    Math.floor(((room + GAP) / across - GAP - left) / count),
    Math.max(grid.step, 72),
  );
  const head = maps[0].title ? 24 : 0,
    tall = head + rows.length * ROW + 46,
    small = { "font-size": 11, fill: MUTED };
  const wide = left + count * step;
  const drawMap = (map, n) =>
    svg(
      "g",
      {
        "data-map": map.title,
        transform: `translate(${(n % across) * (wide + GAP)} ${44 + Math.floor(n / across) * tall})`,
      },
      map.title && [
        sample(map.style, left, 11),
        words(left + 32, 15, shortened(map.title, Math.max(wide - left - 36, 60), 14), {
          "font-weight": 600,
        }),
      ],
      rows.map((row, i) =>
        words(left - 6, head + i * ROW + 16, shortened(row, left, 11), {
          ...small,
          "text-anchor": "end",
        }),
      ),
      grid.headings.map((text, i) =>
        words(left + (i + 0.5) * step, head + rows.length * ROW + 14, shortened(text, step, 11), {
          ...small,
          "text-anchor": "middle",
        }),
      ),
      words(left + (count * step) / 2, head + rows.length * ROW + 30, grid.title, {
        "font-size": 11,
        "text-anchor": "middle",
      }),
      cells.map((cell) => {
        const { value, text, hint, strong } = map.cell(cell),
          [column, row] = grid.locate(cell);
        const [x, y] = [left + column * step, head + row * ROW];
        const { fill, ink } =
          value === null
            ? { fill: "#fff", ink: MUTED }
            : shade(scale.colours, (value - scale.low) / (scale.high - scale.low));
        return svg(
          "g",
          { "data-cell": cellText(cell), "data-clear": strong },
          svg("title", {}, `${cellText(cell)}: ${hint}`),
          svg("rect", {
            x: x + 1,
            y: y + 1,
            width: step - 2,
            height: ROW - 2,
            rx: 2,
            fill,
            stroke: strong ? INK : value === null ? RULE : null,
          }),
          words(x + step / 2, y + 16, text, {
            "font-size": 11,
            "text-anchor": "middle",
            fill: ink,
            "font-weight": strong ? 700 : null,
          }),
        );
      }),
    );
  const width = Math.min(room, Math.max(across * (wide + GAP) - GAP, 360));
  return picture(
    Math.ceil(width),
    44 + Math.ceil(maps.length / across) * tall,
    colourBar(scale, left, Math.min(width - left - 4, 340)),
    maps.map(drawMap),
  );
}

function colourBar({ colours, ends }, left, width) {
  const steps = 60,
    small = { "font-size": 11, fill: MUTED };
  return svg(
    "g",
    { class: "colour-bar", "shape-rendering": "crispEdges" },
    Array.from({ length: steps }, (_, i) =>
      svg("rect", {
        x: left + (i * width) / steps,
        y: 6,
        width: width / steps + 0.5,
        height: 9,
        fill: shade(colours, i / (steps - 1)).fill,
      }),
    ),
    ends.map((text, i) =>
      words(left + (i * width) / 2, 29, text, {
        ...small,
        "text-anchor": ["start", "middle", "end"][i],
      }),
    ),
  );
}
