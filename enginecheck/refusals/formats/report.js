"use strict";
const matrix = document.getElementById("matrix");
const form = document.querySelector("form");
const sources = [...matrix.tBodies].map((body) => ({ body, cells: [...body.rows[0].cells].slice(1) }));

matrix.addEventListener("click", (event) => {
  const row = event.target.closest("tbody > tr:not(.details)");
  if (!row || (!event.target.closest("button") && String(getSelection()))) return;
  const details = row.nextElementSibling;
  details.hidden = !details.hidden;
  row.querySelector("button").setAttribute("aria-expanded", !details.hidden);
});

// A source stays if one of its cells, in the chosen target's column, meets every filter.
function filter() {
  const words = document.getElementById("search").value.toLowerCase().split(/\s+/);
  const tags = [...form.querySelectorAll(".filter")].map((each) => each.value).filter(Boolean);
  const target = document.getElementById("target")?.value;
  const leftOut = (column) => Boolean(target) && Number(column) !== Number(target);
  const headings = [...matrix.tHead.rows[0].cells].slice(1);
  headings.forEach((heading, column) => (heading.hidden = leftOut(column)));
  let count = 0;
  for (const { body, cells } of sources) {
    const name = body.rows[0].cells[0].textContent;
    const details = body.rows[1].cells[0];
    let stays = false;
    cells.forEach((cell, column) => (cell.hidden = leftOut(column)));
    for (const section of details.children) {
      section.hidden = leftOut(section.dataset.column);
      if (stays || section.hidden) continue;
      const cell = cells[section.dataset.column];
      const own = cell.dataset.tags.split(" ");
      const text = `${name} ${cell.textContent}`.toLowerCase();
      stays = tags.every((tag) => own.includes(tag)) && words.every((word) => text.includes(word));
    }
    body.hidden = !stays;
    count += stays;
  }
  document.getElementById("count").value = `${count.toLocaleString("en")} of ${sources.length.toLocaleString("en")}`;
  document.getElementById("nothing").hidden = count > 0;
}

if (form) {
  form.addEventListener("input", filter);
  form.addEventListener("reset", () => setTimeout(filter));
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("pageshow", filter); // by when a browser has put back the last choices
}
