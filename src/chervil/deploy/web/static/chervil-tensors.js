// Typed arrays for the element types, and the checks on a caller's inputs.

import { InputError, listed, quoted, shown } from "./chervil-errors.js";

const SIGNED = { 8: Int8Array, 16: Int16Array, 32: Int32Array, 64: BigInt64Array };
const UNSIGNED = { 8: Uint8Array, 16: Uint16Array, 32: Uint32Array, 64: BigUint64Array };

/** The typed array of an element type, and for an integer or a bool its minimum and maximum. */
export function elementType(dtype) {
  const [, unsigned, width] = /^(u?)int(\d+)$/.exec(dtype === "bool" ? "uint1" : dtype) ?? [];
  if (!width) return { Array: dtype === "float64" ? Float64Array : Float32Array };
  const low = unsigned ? 0n : -(2n ** BigInt(width - 1));
  const high = low + 2n ** BigInt(width) - 1n;
  return { Array: (unsigned ? UNSIGNED : SIGNED)[Math.max(width, 8)], low, high, width };
}

export const sizeOf = (shape) => shape.reduce((product, size) => product * size, 1);
export const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

/**
 * The inputs as {data, shape}, in the model's order and types. One that is `optional` and left out is what a state has
 * `held` for it, if anything.
 */
export function checkedInputs(infos, feed, optional, held) {
  const names = infos.map(({ name }) => name);
  const required = names.filter((name) => !optional.has(name));
  if (typeof feed !== "object" || !feed || Symbol.iterator in feed) {
    throw new InputError(`run takes an object with a {data, shape} for each input: ${listed(required)}`);
  }
  const missing = required.filter((name) => !Object.hasOwn(feed, name));
  const unknown = Object.keys(feed).filter((name) => !names.includes(name));
  if (missing.length || unknown.length) {
    const problems = [missing.length && `missing ${listed(missing)}`, unknown.length && `unknown ${listed(unknown)}`];
    throw new InputError(
      `wrong inputs: ${problems.filter(Boolean).join(", and ")}; the model takes ${listed(required)}`,
    );
  }
  const namedSizes = new Map();
  return infos.map((info) => {
    const refuse = (problem) => {
      throw new InputError(`input ${quoted(info.name)} (${info.dtype} ${shown(info.shape)}) ${problem}`);
    };
    if (!Object.hasOwn(feed, info.name)) {
      if (held.has(info.name)) checkedShape(info, held.get(info.name).shape, namedSizes, refuse);
      return held.get(info.name);
    }
    const { data, shape: given } = feed[info.name] ?? {};
    if (!Array.isArray(data) && !(ArrayBuffer.isView(data) && "length" in data)) {
      refuse("must be {data, shape}, where data is a typed array or a flat array");
    }
    const shape = checkedShape(info, given, namedSizes, refuse);
    if (data.length !== sizeOf(shape))
      refuse(`has ${data.length} elements, but ${shown(shape)} holds ${sizeOf(shape)}`);
    return { data: converted(data, info.dtype, refuse), shape };
  });
}

function checkedShape(info, given, namedSizes, refuse) {
  if (given === undefined) return info.shape.every(Number.isInteger) ? info.shape : refuse("needs a shape");
  if (!Array.isArray(given) || !given.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    refuse(`has the shape ${given}, which is no array of whole numbers`);
  }
  const fits = (size, axis) => typeof size === "string" || size === given[axis];
  if (given.length !== info.shape.length || !info.shape.every(fits)) refuse(`cannot have the shape ${shown(given)}`);
  info.shape.forEach((label, axis) => {
    if (typeof label !== "string") return;
    if (!namedSizes.has(label)) namedSizes.set(label, { size: given[axis], axis, name: info.name });
    const first = namedSizes.get(label);
    if (first.size !== given[axis]) {
      refuse(`has ${given[axis]} for ${label}, where axis ${first.axis} of ${quoted(first.name)} has ${first.size}`);
    }
  });
  return [...given];
}

function converted(data, dtype, refuse) {
  const type = elementType(dtype);
  if (data instanceof type.Array && !(type.width < 8)) return data;
  // Such as pixels that were not scaled, or the bits of float16.
  if (!type.width && !Array.isArray(data) && !data[Symbol.toStringTag].startsWith("Float")) {
    refuse(`takes a ${type.Array.name}, not a ${data[Symbol.toStringTag]}`);
  }
  const isWhole = (x) => typeof x === "bigint" || typeof x === "boolean" || Number.isSafeInteger(x);
  const fits = type.width ? (x) => isWhole(x) && type.low <= x && x <= type.high : (x) => typeof x === "number";
  const convert = type.width === "64" ? BigInt : Number;
  return type.Array.from({ length: data.length }, (_, position) => {
    const element = data[position];
    if (!fits(element))
      refuse(`cannot hold element ${position}, ${Array.isArray(element) ? "an array" : quoted(element)}`);
    return convert(element);
  });
}
