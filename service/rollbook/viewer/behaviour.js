// The three ways to say which rollouts show a behaviour. Trace and Compare both take them.

import { h } from "./dom.js";
import { field } from "./parts.js";

const WAYS = {
  text: ["Text", "I cannot"],
  pattern: ["Regular expression", "assert\\s+True"],
  where: ["SQL condition", "completion_tokens < 20"],
};

/** Return those that the address gives. */
export const behaviourIn = (query) => Object.fromEntries(Object.keys(WAYS).filter((name) => query[name]).map((name) => [name, query[name]]));

export const behaviourFields = (query) => Object.entries(WAYS).map(([name, [label, example]]) =>
  field(label, h("input.code", {
    name, value: query[name], type: name === "text" ? "search" : "text", placeholder: example, spellcheck: "false", autocomplete: "off",
  })));
