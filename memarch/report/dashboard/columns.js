// The scorecard's columns. The chosen task is shown in full, and the others by score and rank.

function scoreBar({ own, series }) {
  if (!own?.estimate) return "";
  const most =
    view.task.measure === "capacity"
      ? Math.max(...view.column.scores.map((score) => score.estimate?.[0] ?? 0))
      : 1;
  const share = (value) => `${Math.min(100, (100 * value) / most)}%`,
    [middle, low, high] = own.estimate;
  const chance = view.task.measure !== "capacity" && view.panel.chance;
  return svg(
    "svg",
    { class: "bar", height: 14, "aria-hidden": true },
    svg("rect", { width: "100%", height: 14, rx: 2, fill: "#eef1f4" }),
    svg("rect", {
      width: share(middle),
      height: 14,
      rx: 2,
      fill: styleOf(series).colour,
      "fill-opacity": own.rank ? 0.62 : 0.25,
    }),
    chance &&
      svg("line", {
        x1: share(chance),
        x2: share(chance),
        y2: 14,
        stroke: MUTED,
        "stroke-dasharray": "2 2",
      }),
    low !== null &&
      [
        [low, high, 7, 7],
        [low, low, 3, 11],
        [high, high, 3, 11],
      ].map(([from, to, y1, y2]) =>
        svg("line", { x1: share(from), x2: share(to), y1, y2, stroke: INK, "stroke-width": 1.2 }),
      ),
  );
}

function gapButton({ own, number }) {
  const best = view.column.scores.find((score) => score.rank),
    lead = own?.rank && leadOf(view.column, own, best);
  if (!lead) return "";
  const onclick = () => {
    change({ a: seriesOf(best).name, b: seriesOf(own).name });
    byId("compare").scrollIntoView();
    byId("second").focus();
  };
  const [middle, interval] = leadText(lead).split(" [");
  return html(
    "button",
    { id: `gap-${number}`, class: "gap", onclick, title: "Compare these two" },
    middle,
    interval && html("small", {}, ` [${interval}`),
    !lead.side && html("span", { class: "tag tie" }, lead.doubt ? "no verdict" : "tie"),
  );
}

// Cells outside the training range set no layer apart if all have them.
function tellingFlags({ flags }) {
  const scored = view.column.scores.filter((score) => score.estimate);
  const usual = scored.every((score) => seriesOf(score).flags.includes("extrapolated"));
  return flags.filter((flag) => flag !== "extrapolated" || !usual);
}

function scorecardColumns(rows) {
  const { task, panel, problem, chosen, budgetIndex } = view,
    some = (has) => rows.some((row) => row.own && has(row));
  const layer = ({ series, number, own }) =>
    html(
      "div",
      { class: "layer" },
      html("input", {
        id: `draw-${number}`,
        type: "checkbox",
        checked: chosen.includes(series.label),
        "aria-label": `Draw ${series.label}`,
        onchange: () => toggleLayer(series.label),
      }),
      swatch(styleOf(series)),
      html(
        "span",
        {},
        nameButton(`name-${number}`, series),
        [
          series.unbounded ? "no budget" : own?.reference,
          series.standIn && "stand-in",
          report.picked.includes(series.label) && "yours",
        ].map((tag) => tag && html("span", { class: "tag" }, tag)),
      ),
    );
  const otherTask = (other) => ({
    key: other.name,
    title: other.name,
    falling: true,
    need: 8,
    value: (row) => row.scores.get(other)?.estimate?.[0],
    cell: (row) => {
      const score = row.scores.get(other);
      if (!score) return "";
      const flags = flagChips(
        seriesOf(score, other).flags.filter((flag) => !["extrapolated", "stand_in"].includes(flag)),
      );
      const text = score.estimate
        ? score.text.split(" [")[0]
        : html("small", { class: "unranked" }, score.text.replaceAll("_", " "));
      const guessing = score.atChance && !seriesOf(score, other).flags.includes("at_chance");
      return html(
        "span",
        { title: score.text },
        text,
        html(
          "span",
          { class: score.leader ? "place best" : "place" },
          score.place && `#${dashed(score.place)}`,
        ),
        flags,
        guessing && html("small", {}, "at chance"),
      );
    },
  });
  const figure = (name, i) => {
    const of = (row) => row.own && row.series.figures.find(([own]) => own === name);
    return {
      key: name,
      title: name,
      falling: true,
      need: 4 - i,
      kind: "number",
      value: (row) => of(row)?.[2],
      cell: (row) => of(row)?.[1].split(" [")[0],
    };
  };
  const cost = ({ name, heading: title, title: hint }) => ({
    key: name,
    title,
    hint,
    need: { write_flops: 7, parameters: 6, bytes: 5 }[name] ?? 3,
    kind: "number",
    value: (row) => row.own?.costs[name]?.[0],
    cell: (row) => row.own?.costs[name]?.[1],
  });
  const figures = unique(
    rows.flatMap((row) => (row.own ? row.series.figures.map(([name]) => name) : [])),
  );
  const seeds = unique(
    rows
      .filter((row) => row.own?.estimate || row.series.flags.includes("seeds_lost"))
      .map((row) => row.series.seeds),
  );
  return [
    {
      key: "rank",
      title: "rank",
      kind: "rank",
      value: (row) => row.own?.rank,
      cell: ({ own }) =>
        own?.rank && html("span", { class: own.leader ? "best" : null }, dashed(own.place)),
    },
    { key: "name", title: panel.noun, value: (row) => row.series.label, cell: layer },
    {
      key: "score",
      title:
        task.measure + (some(({ own }) => own.text.includes("[")) ? " [95%\u00a0interval]" : ""),
      falling: true,
      value: (row) => row.own?.estimate?.[0],
      cell: ({ own }) => (own ? scoreText(own) : html("small", {}, "not run")),
    },
    { key: "bar", title: "", kind: "bars", need: 4.5, cell: scoreBar },
    view.column.leads.length > 0 && {
      key: "gap",
      title: "against the first",
      need: problem.tasks.length > 1 ? 5.5 : 9,
      cell: gapButton,
    },
    (seeds.length > 1 || seeds[0]?.includes("/")) && {
      key: "seeds",
      title: "seeds",
      kind: "number",
      cell: (row) => row.own && row.series.seeds,
    },
    some((row) => tellingFlags(row.series).length) && {
      key: "flags",
      title: "flags",
      cell: (row) => row.own && flagChips(tellingFlags(row.series)),
    },
    task.measure === "capacity" && {
      key: "recall",
      title: "recall",
      kind: "number",
      need: 4,
      cell: ({ own, series }) => own?.estimate && series.recall.split(" [")[0],
    },
    ...figures.filter((name) => name !== task.measure).map(figure),
    ...problem.tasks
      .filter((other) => other !== task && other.columns[budgetIndex].scores.length)
      .map(otherTask),
    ...task.costs
      .filter(
        ({ name }) => ["bytes", ...report.mainCosts].includes(name) || name.endsWith("_tokens"),
      )
      .map(cost),
  ].filter(Boolean);
}
