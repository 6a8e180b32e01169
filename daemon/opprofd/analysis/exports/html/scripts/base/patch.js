// Redrawing in place. Nodes that stay keep their focus, scroll position, selected text and any press in progress.

// Stands in a drawing for a node that looks after its own content.
const kept = (node) => Object.assign(document.createElement("template"), { kept: Object.assign(node, { isKept: true }) });

const patchKey = (node) => node.kept ?? (node.isKept ? node : `${node.nodeName} ${node.id ?? ""} ${node.dataset?.key ?? ""}`);

// Makes the children of `parent` like `drawn`. A child is matched by its tag, id and data-key, and then by order.
function patch(parent, ...drawn) {
  const unused = new Map();
  for (const node of parent.childNodes) {
    const key = patchKey(node);
    (unused.get(key) ?? unused.set(key, []).get(key)).push(node);
  }
  const children = drawn.flat(Infinity).filter((child) => child || child === 0).map((child) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const old = unused.get(patchKey(fresh))?.shift();
    if (fresh.kept) return fresh.kept;
    if (old) makeLike(old, fresh);
    if (fresh instanceof Element) patch(old ?? fresh, [...fresh.childNodes]);
    return old ?? fresh;
  });
  const staying = new Set(children);
  for (const node of [...parent.childNodes]) if (!staying.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of children) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function makeLike(old, fresh) {
  if (old === fresh) return;
  if (old instanceof Text) return old.data === fresh.data || (old.data = fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value; // the page's policy forbids the attribute
    else old.setAttribute(name, value);
  }
  if (old instanceof HTMLOptionElement && old.selected !== fresh.defaultSelected) old.selected = fresh.defaultSelected;
  old.handlers = {};
  for (const [type, handler] of Object.entries(fresh.handlers ?? {})) handle(old, type, handler);
}

// Runs `redraw`, and then puts what the reader was looking at back where it was on the screen.
function keepingPlace(redraw) {
  const focused = document.activeElement;
  const top = (node) => node.getBoundingClientRect().top;
  const isInView = (node) => node.getBoundingClientRect().bottom > 0 && top(node) < innerHeight;
  const landmarks = [focused.closest("section") && focused, ...document.querySelectorAll("main > :not(#choices)")];
  const before = landmarks.filter((node) => node && isInView(node)).map((node) => [node, top(node)]);
  redraw();
  if (document.activeElement === document.body) focused.focus({ preventScroll: true }); // it was moved
  const [anchor, was] = before.find(([node]) => node.isConnected) ?? [];
  if (anchor) scrollBy(0, top(anchor) - was);
}
