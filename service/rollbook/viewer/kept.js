// The image tokens that pruning kept, drawn over their image.

import { h, svg } from "./dom.js";
import { counted } from "./parts.js";
import { picture } from "./picture.js";

const SOURCES = { boxes: "the task's boxes", predictor: "the predictor" };

/** Return a message for each different mask among these rollouts. A group usually has one. */
export function keptTokens(page, rollouts) {
  const byMask = new Map(rollouts.filter((each) => each.pruning).map((each) => [JSON.stringify(each.pruning), each]));
  return [...byMask.values()].map(({ pruning, pictures }) =>
    h("div.message",
      h("div.role", "kept"),
      h("div.said", h("div.gallery", pruning.grids.map((grid) =>
        masked(page, pictures.find((each) => each.digest === grid.digest), grid, pruning.source))))));
}

function masked(page, shown, { columns, rows, kept }, source) {
  const cells = kept.map((cell) => `M${cell % columns} ${Math.floor(cell / columns)}h1v1h-1z`).join("");
  const caption = `${kept.length} of ${counted(columns * rows, "token")}, by ${SOURCES[source]}`;
  const figure = picture(page, shown);
  figure.querySelector(".frame").append(
    svg("svg.mask", { viewBox: `0 0 ${columns} ${rows}`, preserveAspectRatio: "none", role: "img", "aria-label": caption },
      svg("path.dropped", { d: `M0 0H${columns}V${rows}H0z${cells}` }),
      svg("path.kept", { d: cells })));
  figure.querySelector("figcaption").textContent = caption;
  return figure;
}
