// Brings the page up to date in place, so that focus, a selection and typed text outlive a refresh.

export function patch(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, children.flat(Infinity).filter(Boolean));
  // A row that has moved was out of the page for a moment.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchChildren(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const nodes = wanted.map((node) => {
    const kept = spare.get(identity(node))?.shift();
    if (kept && !kept.isEqualNode(node)) patchNode(kept, node);
    return kept ?? node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function patchNode(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    // The page's content security policy forbids setting a style as an attribute.
    if (name === "style") node.style.cssText = value;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const chosen = wanted.querySelector(":scope > option[selected]")?.value;
  patchChildren(node, [...wanted.childNodes]);
  if (chosen !== undefined) node.value = chosen;
}
