// Any two layers: the paired verdict, the same pair elsewhere, and the cells in which they differ.

// The address names a series, and so a budget. At another budget its layer stands in.
function pairOf(column) {
  const scores = [...column.scores].sort((a, b) => !a.rank - !b.rank);
  const wanted = (key) => {
    const series = view.problem.tasks
      .flatMap((task) => report.panels[task.panel].series)
      .find((each) => each.name === address.get(key));
    return series && counterpart(series, view.task, column);
  };
  let [first, second] = ["a", "b"].map(wanted);
  const usual = [
    ...scores.filter((score) => [...view.chosen, ...report.picked].includes(seriesOf(score).label)),
    ...scores,
  ];
  first ??= usual.find((score) => score !== second);
  second ??= usual.find((score) => score !== first);
  return [first, second];
}

function counterpart(series, task, column) {
  return column.scores.find(
    (score) =>
      seriesOf(score, task).label === series.label &&
      seriesOf(score, task).unbounded === series.unbounded,
  );
}

function verdictOf(task, column, first, second) {
  const lacking = [first, second].find((score) => !score.estimate),
    lead = leadOf(column, first, second);
  const none = (why) => ({
    lead: lead?.estimate && lead,
    text: `no verdict: ${why}`,
    short: "no verdict",
  });
  if (first === second) return none("choose two that differ");
  if (lacking) {
    const { label, flags } = seriesOf(lacking, task);
    return none(`${label} ${flags.includes("seeds_lost") ? "lost seeds" : "lacks some scores"}`);
  }
  if (!lead.estimate) return none("they share no seed");
  if (first.atChance && second.atChance)
    return { lead, text: "both at chance", short: "at chance" };
  if (lead.doubt) return { lead, text: lead.doubt, short: "no verdict" };
  if (lead.estimate[1] === null) return none("there is no interval");
  const text = lead.side
    ? `${seriesOf(lead.side > 0 ? first : second, task).label} is better`
    : "no clear difference";
  const short = ["B is better", "tie", "A is better"][lead.side + 1];
  if (lead.tested) return { lead, clear: lead.side, text, short };
  return { lead, text: `${text} (for seed ${lead.seeds[0]} only)`, short: `${short}, one seed` };
}

function intervalPicture(lead, first, second, width) {
  const ratio = view.task.measure === "capacity",
    [a, b] = [first, second].map((score) => new Map(score.bySeed));
  const gaps = lead.seeds.map((seed) =>
    ratio ? Math.log1p(a.get(seed)) - Math.log1p(b.get(seed)) : a.get(seed) - b.get(seed),
  );
  const [middle, low, high] = lead.estimate,
    reach = 1.15 * Math.max(...[...gaps, low ?? 0, high ?? 0].map(Math.abs), 0.005);
  const x = (gap) => (width / 2) * (1 + gap / reach),
    small = { "font-size": 11, fill: MUTED },
    room = width / 2 - 44;
  return picture(
    width,
    74,
    svg("path", { d: `M0 52H${width}`, stroke: RULE }),
    svg("path", { d: `M${x(0)} 4V56`, stroke: MUTED, "stroke-dasharray": "3 3" }),
    low !== null &&
      svg("rect", {
        x: x(low),
        y: 15,
        width: Math.max(x(high) - x(low), 1),
        height: 10,
        rx: 5,
        fill: "#9fb3c8",
      }),
    svg("circle", { cx: x(middle), cy: 20, r: 5, fill: INK }),
    gaps.map((gap) => svg("circle", { cx: x(gap), cy: 40, r: 3, fill: "none", stroke: INK })),
    words(x(0), 69, ratio ? "×1" : "0", { ...small, "text-anchor": "middle" }),
    words(0, 69, `← ${shortened(`${seriesOf(second).label} ahead`, room, 11)}`, small),
    words(width, 69, `${shortened(`${seriesOf(first).label} ahead`, room, 11)} →`, {
      ...small,
      "text-anchor": "end",
    }),
  );
}

function elsewhere(a, b) {
  const { tasks, budgets } = view.problem,
    cell = (task, column) => {
      const pair = [a, b].map((series) => counterpart(series, task, column));
      if (pair.includes(undefined)) return null;
      const { lead, short } = verdictOf(task, column, ...pair);
      return [lead && leadText(lead, task).split(" [")[0], html("small", {}, ` ${short}`)];
    };
  const cells = tasks.map((task) => task.columns.map((column) => cell(task, column)));
  if (cells.flat().filter(Boolean).length < 2 || (a.unbounded && b.unbounded && tasks.length < 2))
    return null;
  const shown = budgets.map((_, i) => i).filter((i) => cells.some((row) => row[i]));
  return html(
    "div",
    { class: "scroll" },
    html(
      "table",
      { class: "plain", id: "elsewhere" },
      html("caption", {}, "The same pair on every task and budget"),
      html(
        "tr",
        {},
        html("td"),
        shown.map((i) => html("th", { scope: "col" }, budgets[i].text)),
      ),
      tasks.map(
        (task, n) =>
          cells[n].some(Boolean) &&
          html(
            "tr",
            {},
            html("th", { scope: "row" }, task.name),
            shown.map((i) => html("td", {}, cells[n][i])),
          ),
      ),
    ),
  );
}

function pairCosts(first, second) {
  const costs = view.task.costs.filter(
    ({ name }) =>
      first.costs[name] &&
      second.costs[name] &&
      (["bytes", ...report.mainCosts].includes(name) || name.endsWith("_tokens")),
  );
  const row = (title, cell) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, title),
      [first, second].map((score) => html("td", { class: "number" }, cell(score))),
    );
  const flagged = [first, second].some((score) => tellingFlags(seriesOf(score)).length);
  return html(
    "table",
    { class: "plain" },
    html(
      "tr",
      {},
      html("td"),
      ["A", "B"].map((side) => html("th", { class: "number" }, side)),
    ),
    row(view.task.measure, (score) => score.text.split(" [")[0].replaceAll("_", " ")),
    costs.map(({ name, title }) => row(title, (score) => score.costs[name][1])),
    flagged && row("flags", (score) => flagChips(tellingFlags(seriesOf(score)))),
  );
}

function differenceMap(lead, a, b, room) {
  const { panel, budget } = view,
    cells = cellDifferences(a, b, lead.seeds),
    gap = (cell) => cell.first - cell.second;
  const reach = Math.max(
    0.1,
    Math.ceil(10 * Math.max(...cells.map((cell) => Math.abs(gap(cell))))) / 10,
  );
  const scale = {
    colours: DIVERGING,
    low: -reach,
    high: reach,
    ends: [`${signed(-reach, 1)}, B ahead`, "0", `A ahead, ${signed(reach, 1)}`],
  };
  const cell = (n) => {
    const own = cells[panel.shared.indexOf(n)];
    const hint = `A ${fixed(own.first, 3)}, B ${fixed(own.second, 3)}${own.p === null ? "" : `, p = ${digits(own.p, 2)}`}`;
    const text = signed(gap(own)).replace(/^.(?=0\.000)/, "");
    return { value: gap(own), text, hint, strong: own.clear };
  };
  const won = (sign) => cells.filter((each) => each.clear && Math.sign(gap(each)) === sign).length;
  const doubtful = cells.filter((each) => each.doubt).length;
  const found =
    lead.seeds.length < 2
      ? "With one seed, no cell can be tested."
      : won(1) + won(-1)
        ? `Of ${cells.length} cells, ${a.label} is clearly ahead in ${won(1)} and ${b.label} in ${won(-1)}.`
        : `With ${lead.seeds.length} seeds, none of the ${cells.length} cells shows a clear difference on its own.`;
  const subtitle = doubtful
    ? `Of ${cells.length} cells, failed replies leave no verdict in ${doubtful}; A is clearly ahead in ${won(1)} and B in ${won(-1)}.`
    : found;
  const caption =
    "An outlined cell differs clearly, allowing for the number of cells: on average at most 5% of the outlines are false. Few seeds find only large differences.";
  const about = {
    title: `Where they differ: ${panel.scoreTitle} of A minus B`,
    subtitle,
    caption: `A is ${a.name}, and B is ${b.name}. ${caption}`,
    file: [a.label, "minus", b.label, panel.sized && budget.text],
  };
  return html(
    "div",
    {},
    figure("difference", about, heatMaps([{ cell }], panel.shared, scale, room, 54)),
    lead.seeds.length > 1 && note(caption),
  );
}

function drawCompare() {
  const { task, column, panel } = view;
  if (column.scores.length < 2) return fill("compare");
  const [first, second] = pairOf(column),
    [a, b] = [first, second].map((score) => seriesOf(score));
  const select = (id, title, own, choose) =>
    choice(
      id,
      title,
      column.scores.map((score) => legendName(seriesOf(score))),
      column.scores.indexOf(own),
      (i) => change({ a: a.name, b: b.name, [choose]: seriesOf(column.scores[i]).name }),
    );
  const { lead, clear, text } = verdictOf(task, column, first, second);
  const whole = byId("answer").clientWidth,
    mapped = lead && panel.shared.length > 1,
    beside = mapped && whole >= 1080;
  const side = beside ? 440 : whole < 624 ? whole : Math.floor((whole - GAP) / 2);
  const over =
    lead &&
    (lead.seeds.length > 1
      ? `over ${lead.seeds.length} paired seeds, each shown as a ring`
      : `over one seed's ${panel.sized ? "test episodes" : "problems"}`);
  const few = lead?.seeds.length === 1 && panel.resampled && Math.min(...a.queries) < 10;
  fill(
    "compare",
    heading(
      `Compare two ${panel.noun}s`,
      html(
        "div",
        { class: "choice" },
        select("first", "A", first, "a"),
        select("second", "B", second, "b"),
      ),
    ),
    html(
      "div",
      { class: beside ? "pair beside" : "pair" },
      html(
        "div",
        { class: "summary" },
        html(
          "div",
          {},
          html("p", { id: "verdict", class: clear ? "verdict clear" : "verdict" }, text),
          lead && [
            html(
              "p",
              { id: "lead" },
              `${capital(task.measure)} of A ${lead.recall ? "over" : "minus"} B: `,
              html("b", {}, leadText(lead)),
            ),
            intervalPicture(lead, first, second, side),
            note(
              lead.estimate[1] !== null && `The bar is the 95% interval ${over}. `,
              few && "With fewer than 10 it is too narrow to show a difference. ",
              [first, second].some((score) => /^[<>~]/.test(score.text)) &&
                "A capacity lies off the grid, so the ratio is only a bound. ",
              lead.recall &&
                `Mean recall of A minus B: ${withInterval(lead.recall, (gap) => signed(gap))}. `,
              a.unbounded !== b.unbounded && "The bytes are not equal: one of them has no budget.",
            ),
          ],
          !(first.estimate && second.estimate) &&
            note("memarch compare can pair them on the seeds and cells that both have."),
        ),
        html("div", {}, pairCosts(first, second)),
      ),
      html(
        "div",
        { class: "detail" },
        mapped && differenceMap(lead, a, b, beside ? whole - side - 2 * GAP : whole),
        first !== second && elsewhere(a, b),
      ),
    ),
  );
}
