// One further thread of the WebAssembly device. It answers with null once it is ready, or else with what went wrong.

import { instantiate } from "./chervil-kernels.js";
import { Team } from "./chervil-threads.js";

self.onmessage = async ({ data: { module, shared, thread, stackEnd } }) => {
  try {
    const team = new Team(shared, Object.values(await instantiate(module, shared.memory, stackEnd)));
    self.postMessage(null);
    team.serve(thread);
    self.close();
  } catch (error) {
    self.postMessage(error.message);
  }
};
