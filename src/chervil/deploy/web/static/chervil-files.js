// Downloads the export's files, and repacks each weight into its back end's layout.

import { ModelError } from "./chervil-errors.js";

const UNITS = { 1: Uint8Array, 2: Uint16Array, 4: Uint32Array, 8: BigUint64Array };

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

  async weight({ file, offset, bytes, itemsize, moves }) {
    const source = new UNITS[itemsize]((await this.bytes(file)).buffer, offset, bytes / itemsize);
    const packed = moves.reduce(moved, source);
    return new Uint8Array(packed.buffer, packed.byteOffset, packed.byteLength);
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

/** A strided copy of `shape` into `length` zeros. Each side is an offset, then the strides. */
function moved(source, { length, shape, from, to }) {
  const result = new source.constructor(length);
  const copy = (axis, read, write) => {
    const [count, readStep, writeStep] = [shape[axis] ?? 1, from[axis + 1] ?? 0, to[axis + 1] ?? 0];
    if (axis < shape.length - 1) {
      for (let i = 0; i < count; i++) copy(axis + 1, read + i * readStep, write + i * writeStep);
    } else {
      for (let i = 0; i < count; i++) result[write + i * writeStep] = source[read + i * readStep];
    }
  };
  copy(0, from[0], to[0]);
  return result;
}
