// Tensors that each run hands to the next. They stay in the back end's memory, as {memory, shape}.

import { InputError, listed, quoted, shown } from "./chervil-errors.js";
import { fromBase64 } from "./chervil-files.js";
import { Sizes } from "./chervil-sizes.js";
import { bytesOf, elementType, sizeOf } from "./chervil-tensors.js";

const described = ({ name, dtype, shape }) => `${quoted(name)} (${dtype} ${shown(shape)})`;

/** What a caller holds. `owner` does its work on the tensors between runs. */
export class State {
  #owner;

  constructor(owner) {
    this.#owner = owner;
  }

  async get(name) {
    return (await this.#owner.read((each) => each === name))[0]?.[1];
  }

  async read() {
    return Object.fromEntries(await this.#owner.read(() => true));
  }

  reset() {
    return this.#owner.reset();
  }
}

/** From outputs' names to inputs': the caller's pairs and the variables that stream, or else all variables. */
export function checkedPairs(given, { inputs, outputs, variables }) {
  const example = "as in { present: 'past' }";
  if (given === undefined) {
    if (!variables.length) throw new InputError(`the model has no variables, so its state needs pairs, ${example}`);
    return new Map(variables.map(({ update, name }) => [update, name]));
  }
  const pairs = new Map(given instanceof Map ? given : Object.entries(given ?? {}));
  if (typeof given !== "object" || Array.isArray(given) || !pairs.size)
    throw new InputError(`a state maps outputs to inputs, ${example}`);
  const find = (infos, kind, name) => {
    const info = infos.find((x) => x.name === name);
    if (info) return info;
    throw new InputError(`the model has no ${kind} ${quoted(name)}; it has ${listed(infos.map((x) => x.name))}`);
  };
  const fed = new Set();
  for (const [output, input] of pairs) {
    const [y, x] = [find(outputs, "output", output), find(inputs, "input", input)];
    if (fed.has(input)) throw new InputError(`input ${quoted(input)} cannot take two outputs`);
    if (x.dtype !== y.dtype || x.shape.length !== y.shape.length)
      throw new InputError(`output ${described(y)} cannot be fed to input ${described(x)}`);
    fed.add(input);
  }
  for (const { update, name, isStreaming } of variables) if (isStreaming && !fed.has(name)) pairs.set(update, name);
  return pairs;
}

function zeros(dtype, shape) {
  return { data: new (elementType(dtype).Array)(sizeOf(shape)), shape };
}

/** The export leaves out the zeros at the end of a variable's bytes. */
export function initialValue({ shape, initial }, dtype) {
  const tensor = zeros(dtype, shape);
  bytesOf(tensor.data).set(fromBase64(initial));
  return tensor;
}

/**
 * Fills the gaps in `tensors`, which are a plan's inputs. A gap is empty along an axis that grows, and otherwise zeros
 * of the size that the other tensors and the plan's checks imply.
 */
export function withFirstValues(tensors, pairs, { inputs, outputs }, table) {
  if (tensors.every(Boolean)) return tensors;
  const sizes = new Sizes(table.sizes);
  tensors.forEach((x, n) => x?.shape.forEach((size, axis) => sizes.set(table.inputs[n].shape[axis], BigInt(size))));
  const isKnown = (size) => !sizes.unknowns(size).length;
  const axes = [...pairs].flatMap(([output, input]) => {
    const after = table.outputs[outputs.findIndex(({ name }) => name === output)].shape;
    return table.inputs[inputs.findIndex(({ name }) => name === input)].shape.map((size, axis) => [size, after[axis]]);
  });
  for (const [before, after] of axes) {
    if (isKnown(before) || before === after) continue;
    const unknowns = sizes.unknowns(after);
    if (unknowns.includes(before) && sizes.operation(after) !== "broadcast") sizes.set(before, 0n);
    else if (unknowns.every((symbol) => symbol === before)) sizes.set(before, sizes.supposing(before, 1n, after));
  }
  sizes.solve(table.hints.zeros);
  for (const length of table.hints.appended) if (!isKnown(length)) sizes.set(length, 0n);
  sizes.solve(table.hints.zeros);
  return tensors.map((tensor, n) => {
    const { shape } = table.inputs[n];
    if (tensor || shape.every(isKnown)) return tensor ?? zeros(inputs[n].dtype, shape.map(sizes.number));
    throw new InputError(`the size of the state ${described(inputs[n])} is unknown, so the first feed must give it`);
  });
}
