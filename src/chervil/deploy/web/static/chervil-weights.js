// Makes a back end's packed weights from the arrays that all back ends share. A recipe is a tree of steps on bytes.

import { bytesOf, elementType } from "./chervil-tensors.js";

const UNITS = { 1: Uint8Array, 2: Uint16Array, 4: Int32Array };
const IS_HALF = /float16$/;

const viewed = (Type, bytes) => new Type(bytes.buffer, bytes.byteOffset, bytes.length / Type.BYTES_PER_ELEMENT);

/** A strided copy of `shape` into `length` zeros. Each side is an offset, then the strides. */
function copy({ unit, length, shape, from, to }, bytes) {
  const Unit = UNITS[unit];
  const [source, result] = [
    new Unit(bytes.buffer, bytes.byteOffset, Math.floor(bytes.length / unit)),
    new Unit(length),
  ];
  const axes = shape.map((count, axis) => ({ count, read: from[axis + 1], write: to[axis + 1] }));
  while (axes.length < 2) axes.unshift({ count: 1, read: 0, write: 0 });
  const [rows, columns] = axes.splice(-2);
  const walk = (axis, read, write) => {
    if (axis === axes.length) return copyMatrix(source, read, result, write, rows, columns);
    for (let i = 0, step = axes[axis]; i < step.count; i++)
      walk(axis + 1, read + i * step.read, write + i * step.write);
  };
  walk(0, from[0], to[0]);
  return result;
}

function copyMatrix(source, read, result, write, rows, { count, read: readStep, write: writeStep }) {
  for (let row = 0; row < rows.count; row++, read += rows.read, write += rows.write) {
    for (let i = 0; i < count; i++) result[write + i * writeStep] = source[read + i * readStep];
  }
}

/** A 16-bit float goes by way of float32. */
function cast({ from, to }, bytes) {
  const numbers = IS_HALF.test(from)
    ? widened(viewed(Uint16Array, bytes), from)
    : viewed(elementType(from).Array, bytes);
  return IS_HALF.test(to) ? halved(new Float32Array(numbers), to) : new (elementType(to).Array)(numbers);
}

function widened(halves, dtype) {
  const words = new Int32Array(halves.length);
  const floats = new Float32Array(words.buffer);
  for (let n = 0; n < halves.length; n++) {
    const code = halves[n] & 0x7fff;
    if (dtype === "bfloat16") words[n] = code << 16;
    else if (code < 0x400) floats[n] = code * 2 ** -24;
    else words[n] = (code << 13) + (code < 0x7c00 ? 0x38000000 : 0x70000000);
    words[n] |= (halves[n] & 0x8000) << 16;
  }
  return floats;
}

/** To the nearest, with ties to even. */
function halved(floats, dtype) {
  const [words, halves] = [new Int32Array(floats.buffer), new Uint16Array(floats.length)];
  const shifted = (code, bits) => (code + (1 << (bits - 1)) - 1 + ((code >> bits) & 1)) >> bits;
  for (let n = 0; n < words.length; n++) {
    const code = words[n] & 0x7fffffff;
    if (code > 0x7f800000) halves[n] = 0x7fff;
    else if (dtype === "bfloat16") halves[n] = shifted(code, 16);
    else if (code < 0x38800000) halves[n] = Math.fround(Math.abs(floats[n]) + 0.5) * 2 ** 24 - 2 ** 23;
    else halves[n] = Math.min(shifted(code - 0x38000000, 13), 0x7c00);
    halves[n] |= (words[n] >> 16) & 0x8000;
  }
  return halves;
}

/** Either operand may be a single number. */
function arithmetic({ do: operation, dtype }, ...operands) {
  const Type = elementType(dtype).Array;
  const isWhole = !dtype.startsWith("float");
  const [a, b] = operands.map((bytes) => new (isWhole ? Int32Array : Float64Array)(viewed(Type, bytes)));
  const [result, aStep, bStep] = [a.length > 1 ? a : b, Number(a.length > 1), Number(b.length > 1)];
  for (let n = 0; n < result.length; n++) {
    const x = a[n * aStep];
    const y = b[n * bStep];
    if (operation === "add") result[n] = x + y;
    else if (operation === "sub") result[n] = x - y;
    else if (operation === "mul") result[n] = isWhole ? Math.imul(x, y) : x * y;
    else result[n] = x >> Math.min(y, 31);
  }
  return new Type(result);
}

function pack({ bits, length }, codes) {
  const result = new Uint8Array(length);
  for (let n = 0; n < codes.length; n++) result[(n * bits) >>> 3] |= (codes[n] & ((1 << bits) - 1)) << ((n * bits) & 7);
  return result;
}

/** A code may begin in one byte and end in the next. */
function unpack({ bits, length }, bytes) {
  const result = new Uint8Array(length);
  for (let n = 0, read = 0, held = 0, count = 0; n < length; n++, held >>= bits, count -= bits) {
    for (; count < bits; count += 8) held |= bytes[read++] << count;
    result[n] = held & ((1 << bits) - 1);
  }
  return result;
}

const STEPS = { copy, cast, pack, unpack, add: arithmetic, sub: arithmetic, mul: arithmetic, shr: arithmetic };

export const filesOf = (recipe) => recipe.of?.flatMap(filesOf) ?? [recipe.file];

export async function made(recipe, downloads) {
  if (!recipe.of) return (await downloads.bytes(recipe.file)).subarray(recipe.offset, recipe.offset + recipe.bytes);
  const operands = await Promise.all(recipe.of.map((operand) => made(operand, downloads)));
  return bytesOf(STEPS[recipe.do](recipe, ...operands));
}
