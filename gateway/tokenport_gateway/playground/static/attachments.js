// The images that go with the next message: picked, pasted or dropped.

import { byId, element } from "./dom.js";

/** An image is `{ name, url }`, where the URL holds its bytes. */
export const thumbnail = ({ name, url }) => element("img", { className: "thumbnail", src: url, alt: name });

export class Attachments {
  #images = [];

  constructor(report) {
    const picker = byId("image-files");
    const add = (files) => this.#add([...files]).catch(() => report("That file cannot be read."));
    const take = (event, files) => {
      if (!files.length) return;
      event.preventDefault();
      add(files);
    };
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      add(picker.files);
      picker.value = ""; // or the same file could not be picked again
    });
    byId("message").addEventListener("paste", (event) => {
      // An office program copies a text together with a picture of it.
      if (!event.clipboardData.types.includes("text/plain")) take(event, event.clipboardData.files);
    });
    document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    document.addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    const removable = (image) => {
      const onclick = () => (this.images = this.#images.filter((other) => other !== image));
      return element("button", { type: "button", ariaLabel: `Remove ${image.name}`, title: "Remove", onclick }, thumbnail(image));
    };
    byId("attached").replaceChildren(...images.map(removable));
  }

  async #add(files) {
    const added = await Promise.all(files.map(async (file) => ({ name: file.name, url: await dataUrl(file) })));
    this.images = [...this.#images, ...added];
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}
