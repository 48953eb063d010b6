// The results that are not ok, with their reasons.

function drawProblems() {
  const lines = drawnSeries()
    .filter(atBudget)
    .flatMap((series) =>
      series.problems.map((text) => html("li", {}, html("b", {}, series.name), `: ${text}`)),
    );
  fill("problems", lines.length > 0 && [heading("Results that are not ok"), html("ul", {}, lines)]);
}
