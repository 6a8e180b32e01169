"""Reading and working the page's flame graph and tables in a browser."""

import base64

from opprofd.analysis.exports.html.data import page_data
from tests.support.export_profiles import profile_of

ROW_HEIGHT = 20
BACKSPACE, TAB, ENTER, ESCAPE = "\ue003", "\ue004", "\ue007", "\ue00c"
LEFT, UP, RIGHT, DOWN = "\ue012", "\ue013", "\ue014", "\ue015"
WALL = "of the sampled wall time of the training thread"

# A run and a view of that many stacks of 1 ms and 30 frames, and one of `deepest`. The page's data holds fewer.
CROWD = """function crowd(count, deepest) {
  const tree = {files: [['/w/model.py', 'user']], frames: [['recurse', 0, 1]], parentsBack: [0], nodeFrames: [0]};
  for (let line = 1; line < 2000; line++) tree.frames.push([`function_${line}`, 0, line]);
  const children = new Map(), nodes = [];
  const below = (node, frame) => {
    if (!children.has(node * 2000 + frame)) {
      children.set(node * 2000 + frame, tree.nodeFrames.length);
      tree.parentsBack.push(tree.nodeFrames.push(frame) - 1 - node);
    }
    return children.get(node * 2000 + frame);
  };
  let seed = 1;
  const pick = (_, level) => 1 + level * 60 + ((seed = (seed * 48271) % 2147483647) % (1 + (level >> 3)));
  for (let i = 1; i < count; i++) nodes.push(Array.from({length: 30}, pick).reduce(below, 0));
  nodes.push(Array(deepest).fill(0).reduce(below, 0));
  const owners = [{main: true, role: 'trainer', thread: 'MainThread', nodes, ms: nodes.map(() => 1)}];
  const stacks = {title: 'sampled wall time', whose: '', tree, owners};
  const view = {measures: [{name: 'wall'}], stacks: () => stacks, selection: {}, isWhole: true};
  return [{tree, weight: 'wall', jobs: [], view: () => view}, view];
}
"""


def settle(page):
    page.driver.execute_async_script(
        "requestAnimationFrame(() => requestAnimationFrame(() => requestAnimationFrame(arguments[0])))"
    )


def press(page, *keys):
    for key in keys:
        page.driver.switch_to.active_element.send_keys(key)
    settle(page)


def click(page, selector, text=""):
    """The first of them that has this text."""
    node = next(node for node in page.all(selector) if text in node.get_attribute("textContent"))
    page.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", node)
    node.click()
    settle(page)


def box_spot(page, across, depth):
    script = """const canvas = document.querySelector('.flame canvas');
        canvas.scrollIntoView({block: 'center'}); return canvas.getBoundingClientRect().toJSON()"""
    settle(page)
    box = page.driver.execute_script(script)
    return {"x": box["left"] + across * box["width"], "y": box["top"] + (depth + 0.5) * ROW_HEIGHT}


def frame_at(page, across, depth, click=False):
    """The tooltip's lines."""
    at = box_spot(page, across, depth)
    page.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", **at})
    for kind in ("Pressed", "Released") if click else ():
        page.mouse(kind, at)
    settle(page)
    return page.texts("#tooltip:not([hidden]) > *")


def search(page, text):
    script = "const box = document.querySelector('#search'); box.focus(); box.select()"
    page.driver.execute_script(script)
    page.driver.execute_cdp_cmd("Input.insertText", {"text": text})
    return found(page)


def found(page):
    return page.texts("#found")[0]


def crumbs(page):
    return page.texts("#crumbs button")


def painted_labels(page):
    """The texts on the canvas, as [text, x, y]."""
    script = """const painted = [], pen = CanvasRenderingContext2D.prototype, fillText = pen.fillText;
        pen.fillText = function (...given) {
          if (this.canvas.closest('.flame')) painted.push(given.slice(0, 3));
          return fillText.apply(this, given);
        };
        dispatchEvent(new Event('themechange'));
        pen.fillText = fillText;
        return painted"""
    settle(page)
    return page.driver.execute_script(script)


def row_names(page, table):
    return page.texts(f"[data-table='{table}'] > .rows > table > tbody > tr > .lead")


def give_new_data(page, windows):
    """As the live page does."""
    data = base64.b64encode(page_data(profile_of(windows))).decode()
    page.driver.execute_async_script("app.show(arguments[0]).then(arguments[1])", data)
    settle(page)
