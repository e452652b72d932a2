// What a reload keeps. It lasts as long as the tab, as the key does, so a shared browser keeps nobody's chat.

import { BASE_URL } from "./api.js";

const ITEM = `page for ${BASE_URL}`;
const BULKY = ["images", "tokens"];

/** What `keep` last saved, or an empty object. `lightened` says that its bulky lists did not fit. */
export function recall() {
  return JSON.parse(sessionStorage.getItem(ITEM)) ?? {};
}

/** Saves what `describe` gives whenever the page is left or hidden, since a phone may discard a hidden page. */
export function keep(describe) {
  const save = () => {
    const state = describe();
    sessionStorage.removeItem(ITEM);
    try {
      sessionStorage.setItem(ITEM, JSON.stringify(state));
    } catch {
      const light = (name, value) => (BULKY.includes(name) ? [] : value); // a tab has about 5 MB
      sessionStorage.setItem(ITEM, JSON.stringify({ ...state, lightened: true }, light));
    }
  };
  addEventListener("pagehide", save);
  document.addEventListener("visibilitychange", () => document.hidden && save());
}
