// Keeps a served page up to date by asking for it again, while it is in view and no text is being copied.
const EVERY_MS = 2000;
let last = "";

function show(html) {
  const old = document.querySelector("main");
  const fresh = new DOMParser().parseFromString(html, "text/html").querySelector("main");
  if (!fresh) throw new Error("the server refused");
  for (const fold of old.querySelectorAll("details[open]")) fresh.querySelector(`#${fold.id}`)?.setAttribute("open", "");
  const scrolled = [...old.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  old.replaceWith(fresh);
  fresh.querySelectorAll(".scroll").forEach((box, number) => (box.scrollLeft = scrolled[number] ?? 0));
  last = html;
}

async function poll() {
  if (!document.hidden && getSelection().isCollapsed) {
    const notice = document.querySelector("#offline");
    try {
      const html = await (await fetch(location.href)).text();
      if (html !== last) show(html);
      notice.hidden = true;
    } catch {
      notice.hidden = false;
    }
  }
  if (document.querySelector("main[data-polls]")) setTimeout(poll, EVERY_MS);
}

setTimeout(poll, EVERY_MS);
