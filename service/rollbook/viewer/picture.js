// An image or a clip, as the model saw it.

import { request, runPath } from "./api.js";
import { fill, h } from "./dom.js";

/**
 * Return a figure for one of a trajectory's or a task's `pictures`. Each `.frame` in it has exactly
 * the shape of one frame, so that a child with `position: absolute; inset: 0` lies over it.
 */
export function picture(page, shown) {
  const [width, height] = shown.size;
  const times = shown.times.length ? shown.times : [null];
  const frames = times.map((time, place) =>
    h("span.frame", { "--shape": width / height, "--place": place, "--frames": times.length },
      h("img", { alt: time == null ? "An image that the model saw" : `The frame at ${time.toFixed(1)} s` }),
      time != null && h("time", `${time.toFixed(1)} s`)));
  const original = shown.original_size.join(" × ");
  const size = shown.size.join(" × ");
  const strip = h("button.frames", { title: "Enlarge or shrink", onclick: () => figure.classList.toggle("large") }, frames);
  const figure = h(`figure.picture.${times.length > 1 ? "clip" : ""}`,
    strip, h("figcaption", size === original ? size : `${size}, from ${original}`));
  source(page, shown.digest).then(
    (url) => frames.forEach((frame) => (frame.firstChild.src = url)),
    (error) => fill(figure, h("p.notice", error.message)));
  return figure;
}

/** Fetched by script, since an `img` cannot send the token, and once for each page. */
function source(page, digest) {
  page.pictures ??= new Map();
  if (!page.pictures.has(digest)) {
    page.pictures.set(digest, (async () => {
      const response = await request(runPath(page.run, "pictures", digest), {}, page.signal);
      const url = URL.createObjectURL(await response.blob());
      page.signal.addEventListener("abort", () => URL.revokeObjectURL(url));
      return url;
    })());
  }
  return page.pictures.get(digest);
}
