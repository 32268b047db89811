// Keeps a page up to date, and applies a filter as it is chosen. The pages work without it.
"use strict";

let latest = document.querySelector("main").innerHTML;

// An update would take away what the reader has selected or is typing.
function isInUse() {
  const isTyping = document.activeElement.matches("main input, main select");
  return isTyping || !document.getSelection().isCollapsed;
}

// "/" is whichever run wrote last, so the page takes the address of the run that it shows.
function keepAddress() {
  const address = document.querySelector("main").dataset.run;
  if (address && location.pathname === "/") history.replaceState(null, "", address);
}

async function refresh() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (fresh.innerHTML === latest || isInUse()) return;
  latest = fresh.innerHTML;
  const main = document.querySelector("main");
  const folds = fresh.querySelectorAll("details");
  main.querySelectorAll("details").forEach((fold, index) => {
    if (folds[index]) folds[index].open = fold.open;
  });
  main.replaceWith(fresh);
  document.querySelector("header nav").replaceWith(page.querySelector("header nav"));
  keepAddress();
}

async function keepFresh() {
  for (;;) {
    const seconds = Number(document.querySelector("main").dataset.refresh);
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    if (document.hidden || isInUse()) continue;
    const isAnswered = await refresh().then(() => true, () => false);
    document.getElementById("offline").hidden = isAnswered;
  }
}

document.addEventListener("change", (event) => {
  if (event.target.matches(".filters select")) event.target.form.requestSubmit();
});

// An address then has only the filters that are set.
document.addEventListener("formdata", (event) => {
  for (const [name, value] of [...event.formData]) {
    if (value === "") event.formData.delete(name);
  }
});

for (const name of ["selectionchange", "focusin", "focusout"]) {
  document.addEventListener(name, () => {
    document.getElementById("paused").hidden = !isInUse();
  });
}

// After Back, a browser would show the filters that were chosen last, over the earlier list.
window.addEventListener("pageshow", (event) => {
  const [visit] = performance.getEntriesByType("navigation");
  if (!event.persisted && visit.type !== "back_forward") return; // the reader may be typing already
  setTimeout(() => document.querySelectorAll("main form").forEach((form) => form.reset()));
});

// A search's hit leads to its turn, whose reply may begin far down.
window.addEventListener("load", () => {
  document.querySelector(".turn:target .found")?.scrollIntoView({ block: "nearest" });
});

keepAddress();
keepFresh();
