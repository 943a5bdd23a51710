// Keeps a page up to date without moving the reader's focus or undoing what they have typed.
// Every page also works without it.
const lost = document.getElementById("lost");
const pause = document.getElementById("pause");
const parts = (page) => [...page.querySelectorAll("[data-live]")];
const shown = new Map(parts(document).map((part) => [part.id, part.innerHTML]));
let paused = false;

function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  const edited = [...part.querySelectorAll("input")].some(
    (input) => input.checked !== input.defaultChecked || input.value !== input.defaultValue,
  );
  return selected || edited;
}

function replace(part, fresh) {
  const controls = () => [...part.querySelectorAll("a, button, input, summary, [tabindex]")];
  const name = (control) => control.name || control.textContent;
  const focused = controls().find((control) => control === document.activeElement);
  const open = [...part.querySelectorAll("details[open] > summary")].map(name);
  shown.set(part.id, fresh.innerHTML);
  part.replaceChildren(...fresh.childNodes);
  for (const summary of part.querySelectorAll("summary")) {
    summary.parentNode.open ||= open.includes(name(summary));
  }
  // Only the very same control gets the focus back: Enter must never press another button.
  controls().find((control) => focused?.isEqualNode(control))?.focus({ preventScroll: true });
}

async function update() {
  const response = await fetch(location.href);
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const fresh of parts(page)) {
    const part = document.getElementById(fresh.id);
    if (part && fresh.innerHTML !== shown.get(part.id) && !inUse(part)) replace(part, fresh);
  }
}

async function repeat() {
  if (!paused && !document.hidden) {
    lost.hidden = await update().then(() => true, () => false);
  }
  setTimeout(repeat, 3000);
}

pause.hidden = false;
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume updates" : "Pause updates";
});
setTimeout(repeat, 3000);
