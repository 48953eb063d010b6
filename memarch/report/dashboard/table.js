// A table that sorts by any heading, and drops its least needed columns until it fits.
//
// A column is {key, title, cell, value, falling, need, kind}. Those with no `need` always stay.

function sortedRows(rows, columns) {
  const wanted = address.get("sort") ?? "",
    column = columns.find(({ key, value }) => value && key === wanted.slice(1));
  if (!column) return rows;
  const sign = wanted[0] === "-" ? -1 : 1;
  const order = (a, b) => (a == null) - (b == null) || sign * ((a > b) - (a < b));
  return [...rows].sort((a, b) => order(column.value(a), column.value(b)));
}

function sortableTable(columns, rows, rowAttributes) {
  const head = ({ key, title, value, falling, kind, hint }) => {
    const sign = address.get("sort")?.slice(1) === key ? address.get("sort")[0] : null;
    const [first, second] = falling ? "-~" : "~-";
    const onclick = () =>
      change({ sort: sign === second ? null : (sign === first ? second : first) + key });
    const sorted = sign && (sign === "-" ? "descending" : "ascending");
    return html(
      "th",
      { scope: "col", class: kind, "aria-sort": sorted, title: hint },
      value ? html("button", { id: `sort-${key}`, onclick }, title) : title,
    );
  };
  const body = rows.map((row) =>
    html(
      "tr",
      rowAttributes(row),
      columns.map(({ cell, kind }) => html("td", { class: kind }, cell(row))),
    ),
  );
  return html(
    "table",
    {},
    html("thead", {}, html("tr", {}, columns.map(head))),
    html("tbody", {}, body),
  );
}

// Columns come back, the most needed first, for as long as each fits. Returns the titles of the rest.
function fitTable(table, columns) {
  const fits = () => table.offsetWidth <= table.parentElement.clientWidth;
  const hide = (column, hidden) => {
    for (const row of table.rows) row.cells[columns.indexOf(column)].hidden = hidden;
  };
  if (fits()) return [];
  const spare = columns.filter((column) => column.need).sort((a, b) => b.need - a.need);
  for (const column of spare) hide(column, true);
  return spare
    .filter((column) => {
      hide(column, false);
      const gone = !fits();
      hide(column, gone);
      return gone;
    })
    .map((column) => column.title);
}
