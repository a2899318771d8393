// Builds elements. Whatever the server says enters the page through these as text, never as markup.

export const byId = (id) => document.getElementById(id);

/** Returns a new element with these properties. Children that are null, undefined or false are left out. */
export function html(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null && child !== false));
  return element;
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/**
 * Gives an element these children, and leaves alone those that it has already.
 *
 * The page is redrawn every second, which must not disturb a click, a selection or a screen reader.
 */
export function fill(element, ...children) {
  const wanted = [...html("div", {}, ...children).childNodes];
  const present = [...element.childNodes];
  wanted.forEach((child, index) => {
    if (!present[index]) element.append(child);
    else if (!present[index].isEqualNode(child)) present[index].replaceWith(child);
  });
  for (const child of present.slice(wanted.length)) child.remove();
}

/** Fills a description list with pairs of a term and its value. */
export function fillFacts(list, pairs) {
  fill(list, ...pairs.flatMap(([term, value]) => [html("dt", {}, term), html("dd", {}, value ?? "–")]));
}

/** Returns a word in a coloured pill. The tone is "good", "bad" or "plain". */
export const badge = (text, tone) => html("span", { className: `badge ${tone}` }, text);
