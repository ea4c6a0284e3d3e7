// A loaded model. Its runs, and all work on its states, take turns.

import { InputError, listed } from "./chervil-errors.js";
import { State, checkedPairs, initialValue, withFirstValues } from "./chervil-state.js";
import { checkedInputs } from "./chervil-tensors.js";

const NO_STATE = { pairs: new Map(), held: new Map() };

export class Model {
  #manifest;
  #plan;
  #turn = Promise.resolve();
  #states = new WeakMap(); // from each State to its pairs, and the tensors that it holds by input
  #forgotten = new FinalizationRegistry((held) => this.#inTurn(() => this.#free(held)));
  #restarts = 0;

  constructor(manifest, plan, facts) {
    this.#manifest = manifest;
    this.#plan = plan;
    Object.assign(this, facts);
  }

  state(pairs) {
    const carried = { pairs: checkedPairs(pairs, this.#manifest), held: new Map() };
    const state = new State({
      read: (isWanted) => this.#inTurn(() => this.#read(carried.held, isWanted)),
      reset: () => this.#inTurn(() => this.#free(carried.held)),
    });
    this.#states.set(state, carried);
    this.#forgotten.register(state, carried.held);
    return state;
  }

  run(feed, { signal, state } = {}) {
    return this.#inTurn(async () => {
      const { pairs, held } = (state === undefined ? NO_STATE : this.#states.get(state)) ?? {};
      if (!pairs) throw new InputError("state must come from the state() of this model");
      const { outputs, variables } = this.#manifest;
      const stays = outputs.map(({ name }) => pairs.has(name));
      const results = await this.#open().run(this.#inputs(feed, pairs, held), stays, signal);
      this.#free(held);
      const named = outputs.map(({ name }, position) => [name, results[position]]);
      for (const [name, tensor] of named) if (pairs.has(name)) held.set(pairs.get(name), tensor);
      const isHidden = (name) => pairs.has(name) || variables.some((x) => x.isHidden && x.update === name);
      return Object.fromEntries(named.filter(([name]) => !isHidden(name)));
    });
  }

  dispose() {
    return this.#inTurn(() => {
      this.#plan?.close();
      this.#plan = null;
    });
  }

  #open() {
    if (!this.#plan) throw new InputError("the model has been disposed of");
    return this.#plan;
  }

  /** Each input comes from the feed, or else from the state, or else it has its first value. */
  #inputs(feed, pairs, held) {
    const { inputs, variables } = this.#manifest;
    const carried = new Set(pairs.values());
    const optional = new Set([...carried, ...variables.filter((x) => x.isHidden).map((x) => x.name)]);
    const restarted = [];
    const tensors = checkedInputs(inputs, feed, optional, held).map((tensor, position) => {
      const variable = !tensor && variables.find(({ name }) => name === inputs[position].name);
      if (variable?.isStreaming && !carried.has(variable.name)) restarted.push(variable.name);
      return variable ? initialValue(variable, inputs[position].dtype) : tensor;
    });
    if (restarted.length && ++this.#restarts === 2)
      console.warn(`Each run starts ${listed(restarted)} anew. To carry it over, pass { state: model.state() } to run`);
    const complete = withFirstValues(tensors, pairs, this.#manifest, this.#plan.table);
    return complete.map((tensor, position) => ({ ...tensor, name: inputs[position].name }));
  }

  async #read(held, isWanted) {
    const [plan, wanted] = [this.#open(), [...held].filter(([name]) => isWanted(name))];
    const copies = await plan.download(wanted.map(([, tensor]) => tensor));
    return wanted.map(([name], position) => [name, copies[position]]);
  }

  #free(held) {
    for (const tensor of held.values()) this.#plan?.free(tensor);
    held.clear();
  }

  #inTurn(work) {
    const result = this.#turn.then(work);
    const done = () => {};
    this.#turn = result.then(done, done);
    return result;
  }
}
