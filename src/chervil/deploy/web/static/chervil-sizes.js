// A plan's sizes. Each is a position in a table of expressions, and its value is a BigInt.

const OPERATIONS = {
  add: (a, b) => a + b,
  multiply: (a, b) => a * b,
  floordiv: (a, b) => (b ? (a - (((a % b) + b) % b)) / b : 0n),
  min: (a, b) => (a < b ? a : b),
  max: (a, b) => (a > b ? a : b),
  broadcast: (a, b) => (a === 1n ? b : a),
};

/** Each value is worked out again only after a symbol has changed. */
export class Sizes {
  #table;
  #symbols = new Map();
  #known = new Map();

  constructor(table) {
    this.#table = table;
  }

  of = (position) => {
    const value = this.#symbols.get(position) ?? this.#known.get(position);
    if (value !== undefined) return value;
    const [operation, ...operands] = this.#table[position];
    const result = operation === "number" ? BigInt(operands[0]) : operands.map(this.of).reduce(OPERATIONS[operation]);
    this.#known.set(position, result);
    return result;
  };

  number = (position) => Number(this.of(position));

  operation = (position) => this.#table[position][0];

  /** Does nothing to a size that is no symbol. */
  set(position, value) {
    if (this.operation(position) !== "symbol" || this.#symbols.get(position) === value) return;
    this.#symbols.set(position, value);
    this.#known.clear();
  }

  /** The symbols that a size depends on, and that have no value yet. */
  unknowns = (position) => {
    const [operation, ...operands] = this.#table[position];
    if (operation === "number" || this.#symbols.has(position)) return [];
    return operation === "symbol" ? [position] : [...new Set(operands.flatMap(this.unknowns))];
  };

  /** The value that a size would have, if a symbol that has none had this one. */
  supposing(symbol, value, position) {
    this.set(symbol, value);
    const result = this.of(position);
    this.#symbols.delete(symbol);
    this.#known.clear();
    return result;
  }

  /** Gives a value to each symbol that is the only unknown of a linear expression that must be 0. */
  solve(zeros) {
    const solveOne = (zero) => {
      const [symbol, other] = this.unknowns(zero);
      if (symbol === undefined || other !== undefined) return false;
      const [offset, next] = [0n, 1n].map((value) => this.supposing(symbol, value, zero));
      const root = next === offset ? -1n : offset / (offset - next);
      if (root < 0n || this.supposing(symbol, root, zero)) return false;
      this.set(symbol, root);
      return true;
    };
    while (zeros.filter(solveOne).length);
  }
}
