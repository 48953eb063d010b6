// The ranked table, and the notes that explain it.

const FIRST_ROWS = 12;
function scoreText(score) {
  const [middle, interval] = score.text.split(" [");
  if (!score.estimate) return html("span", { class: "unranked" }, score.text.replaceAll("_", " "));
  return [
    html("b", {}, middle),
    interval && html("small", {}, ` [${interval}`),
    score.atChance && html("span", { class: "tag" }, "at chance"),
  ];
}

// A row for each layer, with its score on every task, in the order of the chosen one.
function scorecardRows() {
  const rows = new Map();
  for (const task of unique([view.task, ...view.problem.tasks])) {
    for (const score of task.columns[view.budgetIndex].scores) {
      const series = seriesOf(score, task),
        key = `${series.budget} ${series.label}`;
      if (!rows.has(key))
        rows.set(key, {
          series,
          scores: new Map(),
          number: rows.size,
          own: task === view.task ? score : undefined,
        });
      rows.get(key).scores.set(task, score);
    }
  }
  const order = (row) => (row.own?.rank ? 0 : row.own?.reference ? 1 : 2);
  return [...rows.values()].sort((a, b) => order(a) - order(b));
}

// The reader's place is the first new row, and not the button that has moved far below it.
function showAllRows() {
  document.activeElement.blur();
  change({ all: 1 });
  document.querySelectorAll("#scorecard .name")[FIRST_ROWS].focus();
}

function drawScorecard() {
  const { panel, column, budget, chosen } = view,
    all = scorecardRows(),
    columns = scorecardColumns(all);
  const long = all.length > FIRST_ROWS + 3,
    whole = !long || address.has("all");
  const kept = ({ series }, i) =>
    whole || i < FIRST_ROWS || [...chosen, ...report.picked].includes(series.label);
  const rows = sortedRows(all, columns).filter(kept);
  const table = sortableTable(columns, rows, ({ own, series }) => ({
    class: [own?.leader && "leader", report.picked.includes(series.label) && "picked"]
      .filter(Boolean)
      .join(" "),
  }));
  const save = () =>
    download(
      [view.problem.tasks.map((task) => task.name).join("-"), "scorecard", budget.text],
      "csv",
      "text/csv",
      budget.csv,
    );
  const flags = unique(
    all.flatMap((row) =>
      [...row.scores].flatMap(([task, score]) => tellingFlags(seriesOf(score, task))),
    ),
  );
  const unranked = all.filter((row) => row.own && !row.own.estimate).length;
  const ranks = [
    `A ${panel.noun} ranks behind another only if the 95% interval of their paired difference excludes zero. Pairs are tested one by one, with no allowance for their number.`,
    column.scores.some((score) => score.tied) && "A range of ranks is a tie.",
    column.scores.some((score) => score.place.endsWith("?")) &&
      "A ? marks a rank that rests on one seed.",
    panel.noun === "layer" &&
      "A seed is a fresh training, with fresh test episodes that all layers share.",
    `Click a name for its card; tick ${panel.noun}s to draw only those.`,
  ];
  const narrow = html("li", { hidden: true });
  fill(
    "scorecard",
    heading(
      "Scorecard",
      html("button", { id: "save-scorecard", class: "quiet", onclick: save }, "Save CSV"),
    ),
    html("div", { class: "scroll" }, table),
    long &&
      html(
        "button",
        {
          id: "all-rows",
          class: "more",
          onclick: whole ? () => change({ all: null }) : showAllRows,
        },
        whole
          ? "Show fewer"
          : `Show all ${all.length}${unranked ? `, of which ${unranked} could not be ranked` : ""}`,
      ),
    html(
      "ul",
      { class: "note notes" },
      html("li", {}, ranks.filter(Boolean).join(" ")),
      panel.notes.map((line) => html("li", {}, `${line}.`)),
      report.flags
        .filter(([flag]) => flags.includes(flag))
        .map(([flag, mark, meaning]) =>
          html("li", {}, flagChips([flag]), ` ${meaning.slice(mark.length + 2)}.`),
        ),
      narrow,
    ),
  );
  const gone = fitTable(table, columns).filter(Boolean);
  filled(narrow, {}, [`Hidden at this width, but shown in each card: ${gone.join(", ")}.`]).hidden =
    !gone.length;
}
