// Saving a picture, with what it needs to be read alone, and saving a table.

function download(parts, extension, type, content) {
  const words = [report.name, ...parts].filter(Boolean).join("_").replaceAll(" = ", "=");
  const name = words
    .replace(/[^\p{L}\p{N}_=]+/gu, "-")
    .replace(/^-|-$/g, "")
    .slice(0, 120);
  const href = URL.createObjectURL(new Blob([content], { type }));
  html("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// `legend` holds [style, name] pairs.
function savePicture(drawing, { title, subtitle, legend = [], caption = "", file }) {
  const margin = 14,
    room = drawing.width.baseVal.value,
    parts = [];
  let y = margin;
  const write = (text, size, attributes) => {
    for (const line of text ? wrapped(text, 0.88 * room, size) : []) {
      parts.push(words(margin, (y += size + 4), line, { "font-size": size, ...attributes }));
    }
  };
  write(title, 14, { "font-weight": 600 });
  for (const line of [subtitle, view.panel.title]) write(line, 12, { fill: MUTED });
  parts.push(
    svg("g", { transform: `translate(${margin} ${(y += 8)})` }, [
      ...drawing.cloneNode(true).children,
    ]),
  );
  y += drawing.height.baseVal.value;
  let x = Infinity;
  for (const [style, name] of legend) {
    const text = shortened(name, room - 40),
      width = widthOf(text) + 48;
    if (x + width > room + 2 * margin) [x, y] = [margin, y + 20];
    parts.push(sample(style, x, y - 4), words(x + 32, y, text));
    x += width;
  }
  y += 6;
  write(caption, 11, { fill: MUTED });
  const whole = picture(
    room + 2 * margin,
    y + margin,
    svg("rect", { width: "100%", height: "100%", fill: "#fff" }),
    parts,
  );
  download(
    [view.panel.task, ...file],
    "svg",
    "image/svg+xml",
    new XMLSerializer().serializeToString(whole),
  );
}

function figure(id, about, drawing, holder = drawing) {
  const onclick = () => savePicture(drawing, about);
  const save = html(
    "button",
    { id: `${id}-save`, class: "quiet", onclick, "aria-label": `Save as SVG: ${about.title}` },
    "Save SVG",
  );
  const titles = html("div", {}, html("b", {}, about.title), html("span", {}, about.subtitle));
  return html(
    "figure",
    { id, style: `width:${drawing.width.baseVal.value}px` },
    html("figcaption", {}, titles, save),
    holder,
  );
}
