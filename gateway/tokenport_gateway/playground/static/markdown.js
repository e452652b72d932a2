// Markdown as DOM nodes. Only marked's lexer is used: its renderer makes HTML strings, and passes raw HTML on.

import { element } from "./dom.js";
import { lexer } from "./vendor/marked.esm.js";

const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&apos;": "'", "&nbsp;": "\u00a0" };

const INDENTED = /^(?: {2}|\t)[ \t]*\S/m;
const DEEPLY_INDENTED = /^(?: {4}|\t)[ \t]*\S/m; // in a list, prose is often indented a little more than it must be

const NODES = {
  paragraph: (token) => element("p", { dir: "auto" }, ...inside(token)),
  heading: (token) => element(`h${Math.min(token.depth + 1, 6)}`, { dir: "auto" }, ...inside(token)),
  blockquote: (token) => element("blockquote", { dir: "auto" }, ...blocksInside(token)),
  list: (token) => element(token.ordered ? "ol" : "ul", { start: token.start, dir: "auto" }, ...token.items.map(toNode)),
  list_item: (token) => element("li", {}, ...blocksInside(token)),
  checkbox: (token) => (token.checked ? "☑ " : "☐ "),
  code: (token) => codeBlock(token.text),
  unfenced: (token) => Object.assign(codeBlock(token.raw.trimEnd()), { className: "unfenced" }),
  table,
  hr: () => element("hr", {}),
  space: () => "",
  def: () => "",
  html: (token) => (token.block ? element("p", {}, token.raw.trimEnd()) : token.raw),
  text: (token) => (token.tokens ? element("span", {}, ...inside(token)) : plain(token.text)),
  escape: (token) => token.text,
  strong: (token) => element("strong", {}, ...inside(token)),
  em: (token) => element("em", {}, ...inside(token)),
  del: (token) => element("del", {}, ...inside(token)),
  codespan: (token) => element("code", {}, token.text),
  br: () => element("br", {}),
  link: (token) => link(plain(token.href), inside(token)),
  // Fetching an image would send its address, and whatever the model put in it, to a stranger.
  image: (token) => link(plain(token.href), [`Image: ${token.text || token.href}`]),
};

/** Shows a text that grows. Blocks that have not changed keep their nodes, and so their selection and scroll. */
export class Markdown {
  node = element("div", { className: "markdown" });
  #shown = [];

  show(text) {
    try {
      this.#showBlocks(withUnfencedCode(lexer(text), INDENTED));
    } catch {
      this.#showBlocks([{ type: "code", text }]); // nested too deeply for the lexer's stack
    }
  }

  #showBlocks(blocks) {
    const keys = blocks.map((block) => JSON.stringify(block));
    let kept = 0;
    while (kept < keys.length && keys[kept] === this.#shown[kept]) kept++;
    const fresh = blocks.slice(kept).map(toNode);
    while (this.node.childNodes.length > kept) this.node.lastChild.remove();
    this.node.append(...fresh);
    this.#shown = keys;
  }
}

export const codeBlock = (text) => element("pre", { tabIndex: 0 }, element("code", {}, text));

const toNode = (token) => NODES[token.type]?.(token) ?? token.raw;
const inside = (token) => token.tokens.map(toNode);
const blocksInside = (token) => withUnfencedCode(token.tokens, DEEPLY_INDENTED).map(toNode);
const plain = (text) => text.replace(/&\w+;/g, (entity) => ENTITIES[entity] ?? entity);

/** Markdown drops the indentation of code that has no fence. So indented lines, and those they touch, stay as written. */
function withUnfencedCode(tokens, indented) {
  const isProse = (token) => ["paragraph", "text"].includes(token?.type);
  const blocks = [];
  for (const token of tokens) {
    const [before, last] = [blocks.at(-2), blocks.at(-1)];
    const mayBeCode = isProse(token) || token.type === "heading" || token.codeBlockStyle === "indented";
    if (!(mayBeCode && indented.test(token.raw)) && !(isProse(token) && last?.type === "unfenced")) {
      blocks.push(token);
      continue;
    }
    const touches = isProse(last) || last?.type === "unfenced";
    const joined = blocks.splice(blocks.length - (touches ? 1 : last?.type === "space" && before?.type === "unfenced" ? 2 : 0));
    blocks.push({ type: "unfenced", raw: [...joined, token].map(({ raw }) => raw).join("") });
  }
  return blocks;
}

function link(href, children) {
  const allowed = URL.canParse(href) && LINK_PROTOCOLS.includes(new URL(href).protocol);
  if (!allowed) return element("span", {}, ...children);
  // Around an image, this link is the one that was meant.
  const words = children.flatMap((child) => (child.tagName === "A" ? [...child.childNodes] : [child]));
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, ...words);
}

function table(token) {
  const cell = (tag, each) => element(tag, { className: each.align ?? "" }, ...inside(each));
  const row = (tag, cells) => element("tr", {}, ...cells.map((each) => cell(tag, each)));
  const head = element("thead", {}, row("th", token.header));
  const body = element("tbody", {}, ...token.rows.map((cells) => row("td", cells)));
  return element("div", { className: "wide", tabIndex: 0 }, element("table", {}, head, body));
}
