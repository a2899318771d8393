// Remembers which runs are ticked, across reloads of the tab, and which colour each of them has.

const TICKED_AT_ONCE = 8;

export class Ticks {
  // This maps a run's id to the index of its curve's style, which it keeps while it is ticked.
  #styles = new Map(JSON.parse(sessionStorage.getItem("ticks")));

  /** Returns the index of a run's style, or undefined if it is not ticked. */
  styleOf(id) {
    return this.#styles.get(id);
  }

  toggle(id) {
    if (!this.#styles.delete(id)) this.#add(id);
    this.#save();
  }

  /** Ticks the first few of these runs that have a curve, and no others. */
  tickFirst(runs) {
    this.#keepFirst(runs);
    this.#save();
  }

  /** Keeps the newest runs ticked, until the user makes a choice of their own. */
  follow(runs) {
    if (sessionStorage.getItem("ticks") === null) this.#keepFirst(runs);
  }

  #keepFirst(runs) {
    const ids = runs.filter((run) => run.step).slice(0, TICKED_AT_ONCE).map((run) => run.id);
    this.#styles = new Map([...this.#styles].filter(([id]) => ids.includes(id)));
    for (const id of ids) if (!this.#styles.has(id)) this.#add(id);
  }

  #add(id) {
    const taken = new Set(this.#styles.values());
    let style = 0;
    while (taken.has(style)) style++;
    this.#styles.set(id, style);
  }

  #save() {
    sessionStorage.setItem("ticks", JSON.stringify([...this.#styles]));
  }
}
