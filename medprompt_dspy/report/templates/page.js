// Text enters the page only as text nodes, so nothing that a user or a model wrote can become markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

// The keyboard goes where the eye does.
function goTo(target) {
  target.scrollIntoView();
  target.focus({ preventScroll: true });
}

// These are buttons, since the address belongs to the list of questions, and a notebook's frame has none to link to.
const headings = [...document.querySelectorAll("h2[data-short]")];
if (headings.length > 3) {
  const buttons = headings.map((heading) => element("button", { onclick: () => goTo(heading) }, heading.dataset.short));
  document.querySelector("nav").append(...buttons);
}

// Calls `prepare` before printing, and what that returns afterwards.
function whilePrinting(prepare) {
  let undo = null;
  let printing = false;
  const update = (wanted) => {
    if (wanted === Boolean(undo)) return;
    undo?.();
    undo = wanted ? prepare() : null;
  };
  addEventListener("beforeprint", () => update((printing = true)));
  addEventListener("afterprint", () => update((printing = false)));
  // Chrome reports a return to the screen just before it counts the pages, which would cut the printout short.
  matchMedia("print").addEventListener("change", (event) => update(printing || event.matches));
}

whilePrinting(() => {
  const closed = [...document.querySelectorAll("details:not([open], .screen *)")];
  for (const each of closed) each.open = true;
  return () => closed.forEach((each) => (each.open = false));
});
