// The bar at the top: the problem, the task, the budget, and which layers are drawn.

function drawBar() {
  const { problem, task, budget, panel, chosen, families } = view;
  const offer = (draw, key, title, items, current, nameOf, alongside = {}) =>
    items.length > 1 &&
    draw(key, title, items.map(nameOf), items.indexOf(current), (i) =>
      change({ [key]: nameOf(items[i]), ...alongside }),
    );
  fill(
    "choices",
    offer(choice, "problem", "Problem", report.problems, problem, (each) => each.title, {
      task: null,
      sort: null,
    }),
    offer(
      innerWidth < 1000 ? choice : switches,
      "task",
      "Task",
      problem.tasks,
      task,
      (each) => each.name,
    ),
    offer(switches, "budget", "Budget", problem.budgets, budget, (each) => each.text),
  );
  byId("pick").textContent =
    `${capital(panel.noun)}s: ${chosen.length ? `${chosen.length} of` : "all"} ${families.size}`;
  if (!byId("menu").hidden) drawMenu();
}

// Terms are parted by commas or spaces, and any may match. With a *, a term must match the whole.
function matching(query) {
  const patterns = query
    .split(/[\s,]+/)
    .filter(Boolean)
    .map((term) => {
      const parts = term.split("*").map((part) => part.replace(/[$()+.?[\\\]^{|}]/g, "\\$&"));
      return new RegExp(parts.length > 1 ? `^${parts.join(".*")}$` : parts[0], "i");
    });
  const found = ([label, family]) =>
    !patterns.length || patterns.some((pattern) => pattern.test(label) || pattern.test(family));
  return [...view.families]
    .filter(found)
    .map(([label]) => label)
    .sort();
}

function drawMenu() {
  const { chosen, families, column } = view,
    query = byId("search").value.trim(),
    found = matching(query);
  const labels = (scores) => scores.map((score) => seriesOf(score).label),
    ranked = column.scores.filter((score) => score.rank);
  const set = (id, title, layer) => html("button", { id, onclick: () => change({ layer }) }, title);
  fill(
    "sets",
    set("set-all", "All", []),
    ranked.length > 5 && set("set-best", "Best five", labels(ranked.slice(0, 5))),
    query && found.length > 0 && set("set-found", `Only these ${found.length} ↵`, found),
  );
  const group = (family, n) => {
    const own = found.filter((label) => families.get(label) === family),
      whole = own.every((label) => chosen.includes(label));
    const onclick = () =>
      change({
        layer: whole ? chosen.filter((label) => !own.includes(label)) : unique([...chosen, ...own]),
      });
    const tick = (label, i) =>
      html(
        "label",
        {},
        html("input", {
          id: `tick-${n}-${i}`,
          type: "checkbox",
          checked: chosen.includes(label),
          onchange: () => toggleLayer(label),
        }),
        label,
      );
    return html(
      "div",
      {},
      html("button", { id: `family-${n}`, "aria-pressed": whole, onclick }, family),
      own.map(tick),
    );
  };
  fill(
    "ticks",
    found.length
      ? unique(found.map((label) => families.get(label)))
          .sort()
          .map(group)
      : note("Nothing matches."),
  );
}

function showMenu(open) {
  byId("menu").hidden = !open;
  byId("pick").ariaExpanded = open;
  if (!open) return;
  drawMenu();
  byId("search").focus();
}

function wireBar() {
  const picker = byId("picker"),
    search = byId("search");
  byId("pick").onclick = () => showMenu(byId("menu").hidden);
  search.oninput = drawMenu;
  search.onkeydown = ({ key }) => {
    const found = matching(search.value);
    if (key === "Enter" && found.length) change({ layer: search.value.trim() ? found : [] });
  };
  picker.onkeydown = (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault();
    showMenu(false);
    byId("pick").focus();
  };
  for (const type of ["pointerdown", "focusin"]) {
    document.addEventListener(type, ({ target }) => picker.contains(target) || showMenu(false));
  }
  // So that the bar never covers a control that gets the focus.
  const clear = () => {
    document.documentElement.style.scrollPaddingTop = `${byId("bar").offsetHeight + 16}px`;
  };
  new ResizeObserver(clear).observe(byId("bar"));
}
