// A layer's card: what it is, how far it can be trusted, and all its results on this problem.

function cardResults(label) {
  return view.problem.tasks.flatMap((task) => {
    const scores = new Map(
      task.columns.flatMap((column) => column.scores).map((score) => [score.series, score]),
    );
    const own = [...scores.values()]
      .map((score) => ({ task, score, series: seriesOf(score, task) }))
      .filter(({ series }) => series.label === label);
    return own.sort((a, b) => (a.series.budget ?? Infinity) - (b.series.budget ?? Infinity) || 0);
  });
}

// A card's text has `code`, and its equations have subscripts such as k_t and S_{t-1}.
function typeset(text) {
  return text.split(/(`[^`]*`|_\{[^}]*\}|_[a-zA-Z0-9](?!\w))/).map((part, i) => {
    if (i % 2 === 0) return part;
    return part[0] === "`"
      ? html("code", {}, part.slice(1, -1))
      : html("sub", {}, part.replace(/^_\{?|\}$/g, ""));
  });
}

function cardFacts(facts) {
  const known = facts.filter(([, value]) => value?.length);
  return html(
    "dl",
    { class: "facts" },
    known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]),
  );
}

function aboutLayer(series) {
  if (view.panel.noun !== "layer") return null;
  const card = report.cards.find((each) => each.layer === series.layer);
  if (!card || !(card.rule.length || card.paper || card.trust || card.departures.length)) {
    return note(
      series.standIn && "It is, or holds, a stand-in built from a description. ",
      "Its records hold no description. A plug-in's docstring and card appear here once it has run.",
    );
  }
  const departures = card.departures.length
    ? [
        html(
          "ul",
          {},
          card.departures.map((text) => html("li", {}, typeset(text))),
        ),
      ]
    : "None stated.";
  return [
    card.rule.length > 0 &&
      html(
        "div",
        { class: "rule" },
        card.rule.map((paragraph) => html("p", {}, typeset(paragraph))),
      ),
    cardFacts([
      ["Paper", card.paper],
      [
        "Trust",
        card.trust && [
          html("b", { class: series.standIn ? "unranked" : null }, `${capital(card.trust)}.`),
          series.standIn && " Its score is not its paper's.",
        ],
      ],
      ["Tested against", card.oracle],
      ["Departures", departures],
      ["Size is", card.size && typeset(card.size)],
      ["Numbers held", card.state && typeset(card.state)],
    ]),
  ];
}

function drawCard() {
  const dialog = byId("card"),
    results = cardResults(address.get("card"));
  if (!results.length) return dialog.close();
  const budgetText = ({ budget }) =>
    view.problem.budgets.find(({ bytes }) => bytes === budget)?.text ?? "none";
  const here =
    results.find(
      ({ task, series }) =>
        task === view.task && atBudget(series) && series.points.some(Array.isArray),
    ) ?? results[0];
  const { series } = here,
    where = (result) =>
      [result.task.name, view.panel.sized && budgetText(result.series)].filter(Boolean).join(", ");
  const row = (result) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, where(result)),
      html("td", {}, result.score.place && `#${dashed(result.score.place)}`),
      html("td", {}, scoreText(result.score)),
      html("td", {}, `seeds: ${result.series.seeds}`),
      html("td", {}, flagChips(result.series.flags)),
    );
  const flags = unique(results.flatMap((result) => result.series.flags));
  dialog.replaceChildren(
    html(
      "div",
      {},
      html(
        "header",
        {},
        html("div", {}, html("h2", { id: "card-name" }, series.label), note(series.family)),
        html("button", { id: "close-card", onclick: () => dialog.close() }, "Close"),
      ),
      aboutLayer(series),
      html("h3", {}, "Results"),
      html("table", { class: "plain" }, results.map(row)),
      html(
        "ul",
        { class: "note" },
        flags
          .filter((flag) => flagMeanings.has(flag))
          .map((flag) => html("li", {}, flagMeanings.get(flag).meaning)),
        results.flatMap((result) =>
          result.series.problems.map((text) =>
            html("li", { class: "unranked" }, `${where(result)}: ${text}`),
          ),
        ),
      ),
      html("h3", {}, `On ${where(here)}`),
      html(
        "div",
        { class: "columns" },
        cardFacts([
          [report.panels[here.task.panel].scoreTitle, series.recall],
          ...series.figures,
          ...here.task.costs.map(({ name, title }) => [title, here.score.costs[name]?.[1]]),
        ]),
        cardFacts(series.chosen),
      ),
    ),
  );
  if (!dialog.open) dialog.showModal();
}

function wireCard() {
  const dialog = byId("card");
  dialog.onclick = ({ target }) => target === dialog && dialog.close();
  dialog.onclose = () => !dialog.open && address.has("card") && change({ card: null });
}
