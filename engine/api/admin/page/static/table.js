// A table that is updated in place. On a narrow screen, the style sheet turns each of its rows into a card.

import { fill, html } from "./dom.js";

const CONTROLS = "input, button";

export class Table {
  #body = html("tbody", {});
  #rows = new Map();
  #element;
  #columns;
  #key;

  /**
   * Each column has a `title`, and a `cell` that returns an item's text, element or list of those.
   * Its `kind`, if any, is "number" for figures, or "text" for what may be long and has to wrap.
   */
  constructor(element, columns, key = (item) => item.id) {
    this.#element = element;
    this.#columns = columns;
    this.#key = key;
    const titles = columns.map(({ title, kind = "" }) => html("th", { scope: "col", className: kind }, title));
    element.append(html("thead", {}, html("tr", {}, ...titles)), this.#body);
    element.hidden = true;
  }

  show(items) {
    const focused = this.#body.contains(document.activeElement) ? document.activeElement : null;
    const focusedCell = focused?.closest("td");

    const rows = new Map(items.map((item) => [this.#key(item), this.#updateRow(item)]));
    for (const [key, row] of this.#rows) if (!rows.has(key)) row.remove();
    [...rows.values()].forEach((row, index) => {
      if (this.#body.children[index] !== row) this.#body.insertBefore(row, this.#body.children[index] ?? null);
    });
    this.#rows = rows;
    this.#element.hidden = !items.length;

    if (focused && focused !== document.activeElement) this.#refocus(focused, focusedCell);
  }

  #updateRow(item) {
    const row = this.#rows.get(this.#key(item)) ?? this.#newRow();
    this.#columns.forEach(({ cell }, index) => fill(row.cells[index].firstChild, ...[cell(item)].flat()));
    return row;
  }

  #newRow() {
    const cells = this.#columns.map(({ title, kind = "" }) => {
      const cell = html("td", { className: kind }, html("div", {}));
      cell.dataset.title = title;
      return cell;
    });
    return html("tr", {}, ...cells);
  }

  /** Gives the focus back to a control that was moved, or else to the nearest thing that is left. */
  #refocus(control, cell) {
    const candidates = [control, cell.querySelector(CONTROLS), cell, this.#element.closest("section")];
    const target = candidates.find((candidate) => candidate?.isConnected);
    if (!target.matches(CONTROLS)) target.tabIndex = -1;
    target.focus({ preventScroll: true });
  }
}
