// Updates elements in place. Replacing them would lose the focus, and a click that is half done.

import { releaseCharts } from "./attention.js";

export function morph(element, html) {
  const wanted = document.createElement("template");
  wanted.innerHTML = html;
  morphChildren(element, wanted.content);
}

function morphChildren(element, wanted) {
  const old = [...element.childNodes];
  const children = [...wanted.childNodes];
  children.forEach((child, at) => {
    if (!old[at]) element.append(child);
    else morphNode(old[at], child);
  });
  for (const extra of old.slice(children.length)) {
    releaseCharts(extra);
    extra.remove();
  }
}

function morphNode(node, wanted) {
  // What a script has drawn stays for as long as its data does.
  const drawn = node.dataset?.drawn;
  if (node.isEqualNode(wanted) || (drawn && drawn === wanted.dataset?.drawn)) return;
  if (drawn || node.nodeName !== wanted.nodeName || node.nodeType !== Node.ELEMENT_NODE) {
    releaseCharts(node);
    node.replaceWith(wanted);
    return;
  }
  for (const { name } of [...node.attributes]) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morphChildren(node, wanted);
}
