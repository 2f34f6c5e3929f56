"use strict";
// Sorting, filtering and pages for each sortable table. It moves rows about, and never turns text into markup.
const PAGE_ROWS = 25;
const collator = new Intl.Collator("en", { numeric: true });

function make(name, properties) {
  return Object.assign(document.createElement(name), properties);
}

for (const box of document.querySelectorAll(".sortable")) {
  const body = box.querySelector("tbody");
  const headings = [...box.querySelectorAll("th")];
  const rows = [...body.rows, ...box.querySelector("template").content.children];
  const filter = make("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows" });
  const range = make("span");
  const back = make("button", { textContent: "‹", ariaLabel: "Previous page" });
  const on = make("button", { textContent: "›", ariaLabel: "Next page" });
  let first = 0;

  const text = (row) => Array.from(row.cells, (cell) => cell.textContent).join(" ").toLowerCase();

  function show(from) {
    const wanted = filter.value.toLowerCase();
    const kept = wanted ? rows.filter((row) => text(row).includes(wanted)) : rows;
    const last = Math.min(from + PAGE_ROWS, kept.length);
    first = from;
    body.replaceChildren(...kept.slice(first, last));
    const [a, b, all] = [first + 1, last, kept.length].map((count) => count.toLocaleString("en"));
    range.textContent = kept.length ? `${a}–${b} of ${all}` : "no row matches";
    back.disabled = first === 0;
    on.disabled = last === kept.length;
  }

  function sort(heading, column) {
    const isNumber = heading.classList.contains("n");
    const rising = heading.ariaSort ? heading.ariaSort === "descending" : !isNumber;
    for (const other of headings) other.removeAttribute("aria-sort");
    heading.ariaSort = rising ? "ascending" : "descending";
    const keys = new Map(rows.map((row) => [row, row.cells[column].textContent]));
    const value = (key) => parseFloat(key.replaceAll(",", ""));
    rows.sort((one, other) => {
      const [a, b] = [keys.get(one), keys.get(other)];
      // Empty cells go last, whichever way the rest go.
      if (!a || !b) return !a - !b;
      return (isNumber ? value(a) - value(b) : collator.compare(a, b)) * (rising ? 1 : -1);
    });
    show(0);
  }

  headings.forEach((heading, column) => {
    if (!heading.textContent) return;
    heading.replaceChildren(make("button", { textContent: heading.textContent }));
    heading.addEventListener("click", () => sort(heading, column));
  });
  if (rows.length > PAGE_ROWS) {
    const controls = make("div", { className: "controls" });
    controls.append(filter, range, back, on);
    box.prepend(controls);
    filter.addEventListener("input", () => show(0));
    back.addEventListener("click", () => show(first - PAGE_ROWS));
    on.addEventListener("click", () => show(first + PAGE_ROWS));
    show(0);
  }
}
