// Downloads the export's files.

import { ModelError } from "./chervil-errors.js";

export const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

/** JSON that the export has deflated. */
export function inflated(text) {
  return new Response(new Blob([fromBase64(text)]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

export class Downloads {
  #files;
  #options;
  #started = new Map();
  #loaded = 0;
  #total = 0;

  constructor(files, options) {
    this.#files = files;
    this.#options = options;
  }

  start(names) {
    for (const name of names) this.bytes(name).catch(() => {}); // whoever needs the file gets the error
  }

  bytes(name) {
    if (!this.#started.has(name)) this.#started.set(name, this.#download(name));
    return this.#started.get(name);
  }

  async json(name) {
    const text = new TextDecoder().decode(await this.bytes(name));
    try {
      return JSON.parse(text);
    } catch (cause) {
      throw new ModelError(`${name} is damaged: ${cause.message}`, { cause });
    }
  }

  async #download(name) {
    const { baseUrl, fetch = globalThis.fetch, onProgress, signal } = this.#options;
    const { bytes, digest } = this.#files[name];
    const data = new Uint8Array(bytes);
    let url = name;
    let filled = 0;
    this.#total += bytes;
    try {
      // The digest keeps a cache from answering with the file of an earlier export.
      url = new URL(`${String(baseUrl).replace(/\/?$/, "/")}${name}?v=${digest}`, globalThis.location?.href);
      const response = await fetch(url, { signal });
      if (!response.ok) throw new Error(`the server answered ${response.status}`);
      const reader = response.body?.getReader();
      for (let chunk; (chunk = (await reader?.read())?.value); filled += chunk.length) {
        if (filled + chunk.length <= bytes) data.set(chunk, filled);
        this.#loaded += chunk.length;
        onProgress?.(Math.min(this.#loaded, this.#total), this.#total);
      }
    } catch (cause) {
      signal?.throwIfAborted();
      throw new ModelError(`cannot download ${url}: ${cause.message}`, { cause });
    }
    if (filled !== bytes) throw new ModelError(`${url} has ${filled} bytes, but the export wrote ${bytes}`);
    return data;
  }
}
