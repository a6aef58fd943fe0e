// Shows the panels that Python lays out, and sends back what the reader does.

import { drawAttention, releaseCharts } from "./attention.js";
import { keepTabStop, onKey } from "./keys.js";
import { morph } from "./morph.js";
import { Requests } from "./requests.js";

// Only a click that takes longer than this dims the answer. A running CSS animation would do the
// same, but would have the browser draw frames all through the wait.
const SLOW = 250;

// The bundle is over a megabyte, so it is fetched when first needed, and once for the whole page.
async function loadCircuitsvis(requests) {
  if (!globalThis.lensArithCircuitsvis) {
    const { bundle } = await requests.ask("circuitsvis");
    const module = new Blob([bundle, "\nexport default CircuitsVis;"], { type: "text/javascript" });
    globalThis.lensArithCircuitsvis ??= import(URL.createObjectURL(module));
  }
  return (await globalThis.lensArithCircuitsvis).default;
}

// A tall map opens at the first part that is selected or ablated.
function scrollToMarked(root) {
  const band = root.querySelector('.la-grid:has(:is(.la-part, td)[aria-selected="true"])');
  const top = (element) => element.getBoundingClientRect().top;
  if (band) band.parentElement.scrollTop += top(band) - top(band.parentElement);
}

function render({ model, el }) {
  el.innerHTML = model.get("_frame");
  const root = el.firstElementChild;
  const fields = () => root.querySelectorAll("[data-value]");
  let focused, slow;

  // The saved copy that follows in the cell's output is for when this view cannot be shown.
  const hiding = document.createElement("style");
  const copy = `.la-copy-${root.dataset.name}`;
  hiding.textContent = `${copy}, .jp-OutputArea-child:has(${copy}) { display: none !important }`;
  document.head.append(hiding);

  // What is being typed stays, and so does a refused prompt for as long as its error is shown.
  function fill() {
    const refused = root.querySelector(".la-error").textContent;
    for (const field of fields()) {
      if (field.typing || (refused && field.value && field.matches("textarea"))) continue;
      field.value = field.sent = field.dataset.value;
    }
  }

  function undim() {
    slow = clearTimeout(slow);
    root.classList.remove("la-slow");
  }

  function answered({ acting, working }) {
    if (root.dataset.live === "unknown") scrollToMarked(root);
    root.dataset.live = "true";
    root.dataset.acting = acting;
    root.setAttribute("aria-busy", acting || working);
    if (acting) return;
    undim();
    for (const cell of root.querySelectorAll(".la-clicked")) cell.classList.remove("la-clicked");
    fill();
    // The answer is painted first.
    setTimeout(() => drawAttention(root, () => loadCircuitsvis(requests)), 20);
  }

  function lost() {
    undim();
    root.dataset.live = root.dataset.acting = "false";
    root.setAttribute("aria-busy", "false");
  }

  const requests = new Requests(model, answered, lost);

  function act(action) {
    if (root.dataset.live === "false") return;
    root.dataset.acting = "true";
    root.setAttribute("aria-busy", "true");
    slow ??= setTimeout(() => root.classList.add("la-slow"), SLOW);
    requests.act(action);
  }

  for (const panel of root.querySelectorAll("[data-panel]")) {
    const trait = `_${panel.dataset.panel}`;
    const show = () => {
      morph(panel, model.get(trait));
      keepTabStop(root, focused);
      // The same explorer may be shown, and typed in, under another cell.
      if (root.dataset.acting === "false") fill();
    };
    model.on(`change:${trait}`, show);
    show();
  }
  fill();

  root.addEventListener("click", (event) => {
    const control = event.target.closest("[data-do]");
    if (!control || root.dataset.live === "false") return;
    control.classList.add("la-clicked");
    act(JSON.parse(control.dataset.do));
  });
  root.addEventListener("input", (event) => (event.target.typing = true));
  root.addEventListener("change", ({ target }) => {
    target.typing = false;
    if (target.value === target.sent) return; // Leaving the field after Enter.
    target.sent = target.value;
    act([target.name, target.value]);
  });
  root.addEventListener("keydown", (event) => onKey(event, root));
  root.addEventListener("focusin", ({ target }) => {
    if (target.matches(".la-grid [data-do]")) keepTabStop(root, (focused = target));
  });

  // It counts as live from the kernel's first answer until the front end reports it gone.
  root.dataset.live = "unknown";
  model.on("comm_live_update", () =>
    setTimeout(() => el.closest(".jupyter-widgets-disconnected") && lost()),
  );
  requests.run();

  return () => {
    requests.close();
    releaseCharts(root);
    hiding.remove();
  };
}

export default { render };
