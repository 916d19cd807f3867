// What the reader left behind at each entry of the browser's history, for when they come back.

const MOST = 50;
const places = new Map();

history.scrollRestoration = "manual"; // the browser would scroll before the page is there

/** A page keeps in the place's `memory` whatever it needs to look as it did, such as its rows. */
export function currentPlace() {
  if (!places.has(history.state)) {
    history.replaceState(Math.random(), "");
    places.set(history.state, { memory: {}, scroll: 0, unfolded: null });
    if (places.size > MOST) places.delete(places.keys().next().value);
  }
  return places.get(history.state);
}

export function leave(place, main) {
  place.scroll = scrollY;
  place.unfolded = folds(main).map((each) => each.open);
}

export function restore({ scroll, unfolded }, main) {
  if (unfolded) folds(main).forEach((each, i) => (each.open = unfolded[i]));
  scrollTo(0, scroll);
}

const folds = (main) => [...main.querySelectorAll("details")];
