// Reading a plot's values, by pointer or by arrow keys.
//
// A stop is {x, y, title, rows}. Without y it lists all that stand at x, so none hides another.

function readable(id, title, drawing, stops, [top, bottom]) {
  const readout = html("div", { class: "readout", role: "status" }),
    cursor = html("div", { class: "cursor", hidden: true });
  const width = drawing.width.baseVal.value;
  let shown = -1;
  function show(index) {
    const stop = stops[(shown = index)];
    cursor.hidden = !stop;
    readout.replaceChildren();
    if (!stop) return;
    const [x, y] = stop.at;
    cursor.classList.toggle("ring", y !== null);
    cursor.style.cssText =
      y === null ? `left:${x}px;top:${top}px;height:${bottom - top}px` : `left:${x}px;top:${y}px`;
    const rows = stop
      .rows()
      .map(([style, name, text]) =>
        html(
          "tr",
          {},
          html("td", {}, style && swatch(style)),
          html("td", {}, name),
          html("td", {}, text),
        ),
      );
    filled(readout, {}, [html("b", {}, stop.title), html("table", {}, rows)]);
    // Beside the cursor on the side with more room, and always inside the window.
    const start = holder.getBoundingClientRect().left,
      wide = readout.offsetWidth,
      page = document.documentElement.clientWidth;
    const wanted = start + x + 14 + wide < page ? x + 14 : x - 14 - wide;
    readout.style.cssText = `left:${Math.max(wanted, 4 - start)}px;top:${y === null ? top : Math.max(y - 20, 0)}px`;
  }
  function point(event) {
    const box = drawing.getBoundingClientRect(),
      x = event.clientX - box.left,
      y = event.clientY - box.top;
    const distances = stops.map(({ at }) => Math.hypot(at[0] - x, (at[1] ?? y) - y));
    show(distances.indexOf(Math.min(...distances)));
  }
  function onkeydown(event) {
    const next = { ArrowRight: shown + 1, ArrowLeft: shown - 1, Home: 0, End: stops.length - 1 }[
      event.key
    ];
    if (event.key === "Escape") show(-1);
    if (next === undefined) return;
    event.preventDefault();
    show(Math.max(0, Math.min(next, stops.length - 1)));
  }
  const holder = html(
    "div",
    {
      id,
      class: "readable",
      tabindex: 0,
      role: "group",
      "aria-label": `${title}. The left and right arrows read its values.`,
      style: `width:${width}px`,
      onpointermove: point,
      onpointerdown: point,
      onpointerleave: () => show(-1),
      onkeydown,
      onfocus: () => shown < 0 && show(0),
      onblur: () => show(-1),
    },
    drawing,
    cursor,
    readout,
  );
  return holder;
}
