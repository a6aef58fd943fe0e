// One request is under way at a time. Clicks that come meanwhile go together in the next, ahead of
// any slow work, so the kernel never works out a state that the reader has already left.

const SNAPSHOT_DELAY = 400;

export class Requests {
  #model;
  #changed;
  #lost;
  #replies = new Map();
  #actions = [];
  #running = false;
  #timer;

  // `changed` is told when the kernel has answered, and whether more is to come. `lost` is called
  // when a request cannot be sent, which is JupyterLab's only sign that a kernel was shut down.
  constructor(model, changed, lost) {
    this.#model = model;
    this.#changed = changed;
    this.#lost = lost;
    model.on("msg:custom", this.#receive);
  }

  #receive = (reply) => {
    this.#replies.get(reply.id)?.(reply);
    this.#replies.delete(reply.id);
  };

  ask(want, more = {}) {
    const id = Math.random().toString(36).slice(2);
    return new Promise((resolve) => {
      this.#replies.set(id, resolve);
      try {
        this.#model.send({ id, want, ...more });
      } catch {
        this.#lost();
      }
    });
  }

  act(action) {
    this.#actions.push(action);
    this.run();
  }

  async run() {
    if (this.#running) return;
    this.#running = true;
    clearTimeout(this.#timer);
    let more = true;
    while (more || this.#actions.length) {
      const actions = this.#actions.splice(0);
      ({ more } = await this.ask(actions.length ? "actions" : "work", { actions }));
      this.#changed({ acting: this.#actions.length > 0, working: more });
    }
    this.#running = false;
    this.#timer = setTimeout(() => this.ask("snapshot"), SNAPSHOT_DELAY);
  }

  close() {
    clearTimeout(this.#timer);
    this.#model.off("msg:custom", this.#receive);
  }
}
