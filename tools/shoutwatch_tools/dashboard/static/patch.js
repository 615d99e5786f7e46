// Updates the page in place from new HTML, so that focus, scroll positions and drafts survive.

const CLIENT_ATTRIBUTES = ["aria-disabled"]; // set by buttons.js, not by the server

// A note that is being edited stays, even if its episode has left the list.
function isBeingEdited(node) {
  return node.querySelector?.(".note[data-draft], .note:focus-within");
}

function patchNode(node, source) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    node.data = source.data;
    return;
  }
  if (node.matches("[data-static], [data-draft]")) return;
  for (const name of node.getAttributeNames()) {
    if (!source.hasAttribute(name) && !CLIENT_ATTRIBUTES.includes(name)) node.removeAttribute(name);
  }
  for (const { name, value } of source.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, source);
  if (node.matches("textarea") && node.value !== node.defaultValue) node.value = node.defaultValue;
}

// Makes the children of `parent` equal to those of `source`, which is consumed.
// Nodes are matched by id, or in order by tag if they have none.
export function patchChildren(parent, source) {
  const focusedElement = document.activeElement;
  const getKey = (node) => `${node.nodeName}#${node.id ?? ""}`;
  const unmatched = new Map();
  for (const node of parent.childNodes) {
    if (!unmatched.has(getKey(node))) unmatched.set(getKey(node), []);
    unmatched.get(getKey(node)).push(node);
  }
  const nextNodes = [...source.childNodes].map((sourceNode) => {
    const node = unmatched.get(getKey(sourceNode))?.shift();
    if (node && !node.isEqualNode(sourceNode)) patchNode(node, sourceNode);
    return node ?? sourceNode;
  });
  const obsoleteNodes = new Set([...unmatched.values()].flat());
  for (const node of obsoleteNodes) {
    if (!isBeingEdited(node)) node.remove();
  }
  // Moving an element resets its focus and scroll position, so only misplaced elements move.
  const elements = new Set(nextNodes.filter((node) => node.nodeType === Node.ELEMENT_NODE));
  let cursor = parent.firstChild;
  for (const node of nextNodes) {
    if (elements.has(node) && node.parentNode === parent) {
      while (cursor && !elements.has(cursor)) cursor = cursor.nextSibling;
    }
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
  if (focusedElement !== document.activeElement) focusedElement.focus({ preventScroll: true });
}
