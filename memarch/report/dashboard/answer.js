// The opening: the result in words, beside one worked episode of the task.

function drawAnswer() {
  const { answers } = view.column,
    { panel } = view;
  const answer = (id, question, text) =>
    html("div", { id }, html("dt", {}, question), html("dd", {}, emphasised(text)));
  const settings = note(`Settings: ${panel.title}. ${panel.terms}`);
  fill(
    "answer",
    html(
      "div",
      { class: "opening" },
      html(
        "div",
        {},
        html("h1", {}, answers.headline),
        html("p", { class: "lede" }, answers.measured),
        !panel.guide.episode && settings,
      ),
      panel.guide.episode && html("div", {}, episode(panel), settings),
    ),
    html(
      "dl",
      { class: `answers ${answers.kind}` },
      answer("wins", `Which ${panel.noun} wins?`, [...answers.wins, ...ownPlaces()]),
      answer("sure", "How sure is that?", answers.sure),
      answer("cost", "At what cost?", answers.cost),
    ),
  );
}

// Where the reader's own layers stand among the published ones.
function ownPlaces() {
  const ranked = view.column.scores.filter((score) => score.rank);
  const own = ranked.filter((score) => report.picked.includes(seriesOf(score).label));
  return own.map((score) =>
    html(
      "b",
      {},
      `Your ${seriesOf(score).label} ranks ${dashed(score.place)} of ${ranked.length}.`,
    ),
  );
}

// Each sentence is a paragraph of its own, and the first is the answer.
const emphasised = (sentences) =>
  sentences.map((sentence, i) => html("p", { class: i ? null : "first" }, sentence));

function episode({ guide, sized }) {
  const event = (text, role = "") => html("span", { class: `event ${role}` }, text);
  const stream = guide.episode.split(" ").map((each) => event(...each.split(":")));
  const roles = Object.entries(guide.roles).map(([role, meaning]) =>
    html("li", {}, html("i", { class: `event ${role}` }), html("span", {}, meaning)),
  );
  const budget =
    "Budget B caps the bytes of memory, which is all that passes from the stream to the question.";
  return html(
    "aside",
    { class: "episode", "aria-label": "One episode of the task" },
    html("p", { class: "eyebrow" }, "One episode"),
    html(
      "p",
      { class: "stream" },
      stream,
      html(
        "span",
        { class: "asked" },
        event(guide.question, "question"),
        "→",
        event(guide.answer, "answer"),
      ),
    ),
    html(
      "ul",
      {},
      roles,
      sized && html("li", {}, html("i", { class: "event question" }), html("span", {}, budget)),
    ),
  );
}
