// Keeps a page up to date, and applies a filter as it is chosen. The pages work without it.
"use strict";

let latest = document.querySelector("main").innerHTML;

function isInUse() {
  const isTyping = document.activeElement.matches("main input, main select");
  return document.hidden || isTyping || !document.getSelection().isCollapsed;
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
}

async function keepFresh() {
  for (;;) {
    const seconds = Number(document.querySelector("main").dataset.refresh);
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    if (isInUse()) continue;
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

keepFresh();
