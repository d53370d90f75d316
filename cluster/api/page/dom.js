// Building and updating elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that selections, tooltips and animations outlive a poll.
export function update(parent, children) {
  children.forEach((fresh, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(fresh);
    else if (old.isEqualNode(fresh)) return;
    else if (old.nodeName !== fresh.nodeName || fresh instanceof Text) old.replaceWith(fresh);
    else {
      for (const name of old.getAttributeNames()) {
        if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of fresh.attributes) set(old, name, value);
      update(old, [...fresh.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const setText = (element, text) => update(element, [new Text(text)]);

export const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) set(element, name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

function set(element, name, value) {
  if (name === "style") element.style.cssText = value; // the page's policy forbids the attribute
  else element.setAttribute(name, value);
}
