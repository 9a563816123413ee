// nbddp's extension for JupyterLab 4 and Notebook 7. This file is both its source and what the browser loads.
//
// Whenever a notebook connects to its kernel, it asks for the cells that show a run and that are newer there than here.
// It replaces their outputs with the kernel's transcript, and applies their later messages as JupyterLab would have.
// The kernel's side is ../tap.py.
"use strict";

(() => {
  const OUTPUTS = ["stream", "display_data", "execute_result", "error"];

  function element(tag, properties, ...children) {
    const node = Object.assign(document.createElement(tag), properties);
    node.append(...children);
    return node;
  }

  const codeCells = (model) => [...model.cells].filter((cell) => cell.type === "code");

  const showsLiveView = (cell) =>
    cell.outputs.toJSON().some((output) => `${output.data?.["text/html"]}`.includes('class="nbddp-live"'));

  // One execution of a cell whose outputs this extension writes.
  class AdoptedCell {
    constructor(notebook, cell, kept) {
      this.notebook = notebook;
      this.id = cell.id;
      this.kept = kept;
      this.displays = new Map(); // from a display's id to its places among the outputs
      this.footers = {}; // by name, the nodes below the outputs
      this.futures = notebook.futuresOf(this.id);
      // A request of this page's own would write the same outputs again, or ask for input a second time.
      for (const future of this.futures.filter((each) => !each.isDisposed)) {
        future.registerMessageHook((message) => message.header.msg_type === "status");
        future.onStdin = () => {};
      }
      cell.outputs.clear();
      cell.trusted = true; // as after any execution, and only now that the file's outputs are gone
      this.length = 0;
      for (const message of kept.messages) this.apply(...message);
      this.setBusy(kept.busy);
      if (cell.sharedModel.getSource().trim() !== kept.source.trim()) this.sayWhatRan();
      this.outputs = cell.outputs;
      this.outputs.changed.connect(this.onOutputsChanged, this);
    }

    get cell() {
      return codeCells(this.notebook.context.model).find((cell) => cell.id === this.id);
    }

    // Whether the cell has been deleted, or run again from this page.
    get isOver() {
      return !this.cell || this.notebook.futuresOf(this.id).some((future) => !this.futures.includes(future));
    }

    onOutputsChanged() {
      if (!this.outputs.length) this.setFooter("source", null);
    }

    apply(kind, content) {
      const { outputs } = this.cell;
      const { transient, ...output } = content;
      if (outputs.length !== this.length) this.displays.clear(); // the user has cleared them
      if (kind === "clear_output") {
        this.clearsNext = true;
        if (!content.wait) this.clearIfDue();
      } else if (OUTPUTS.includes(kind)) {
        this.clearIfDue();
        outputs.add({ ...output, output_type: kind });
        const id = transient?.display_id;
        if (id) this.displays.set(id, [...(this.displays.get(id) ?? []), outputs.length - 1]);
      } else if (kind === "update_display_data") {
        for (const at of this.displays.get(transient?.display_id) ?? []) {
          outputs.set(at, { ...output, output_type: "display_data" });
        }
      } else if (kind === "nbddp_prompt") {
        this.setFooter("prompt", "echo" in content ? null : () => this.inputBox(content));
        if ("echo" in content) this.apply("stream", { name: "stdout", text: content.echo });
      } else if (kind === "status" && content.execution_state === "idle") {
        this.setBusy(false);
      }
      this.length = outputs.length;
    }

    clearIfDue() {
      if (!this.clearsNext) return;
      this.clearsNext = false;
      this.cell.outputs.clear();
      this.displays.clear();
    }

    setBusy(isBusy) {
      this.cell.executionCount = isBusy ? null : this.kept.count;
      this.cell.executionState = isBusy ? "running" : "idle";
      if (!isBusy) this.setFooter("prompt", null);
    }

    // The kernel sent its request for input to a page that may be gone, but it takes the reply from any.
    inputBox({ prompt, password }) {
      const input = element("input", { className: "jp-Stdin-input", type: password ? "password" : "text" });
      input.onkeydown = (event) => {
        if (event.key !== "Enter") return;
        event.stopPropagation();
        this.notebook.kernel.sendInputReply({ status: "ok", value: input.value }, this.kept.header);
      };
      // The next line of a debugging session, unless the user is typing elsewhere.
      if (document.activeElement === document.body) requestAnimationFrame(() => input.focus({ preventScroll: true }));
      return element("div", { className: "jp-Stdin" }, element("pre", { className: "jp-Stdin-prompt" }, prompt, input));
    }

    sayWhatRan() {
      const summary = "This output is from another version of the cell than the one above. Show the code that ran.";
      this.setFooter("source", () =>
        element("details", {}, element("summary", {}, summary), element("pre", {}, this.kept.source)),
      );
    }

    // Footers are on the screen only. `make` gives a node for each view of the notebook.
    setFooter(name, make) {
      for (const node of this.footers[name] ?? []) node.remove();
      this.footers[name] = (make ? this.notebook.widgetsOf(this.id) : []).map((widget) =>
        widget.outputArea.node.appendChild(element("div", { className: "nbddp-footer" }, make())),
      );
    }

    dispose() {
      this.outputs.changed.disconnect(this.onOutputsChanged, this);
      for (const name in this.footers) this.setFooter(name, null);
    }
  }

  // One open notebook, with any number of views.
  class Notebook {
    static count = 0;

    constructor(app, tracker, context) {
      Object.assign(this, { app, tracker, context, number: ++Notebook.count });
      this.adopted = new Map(); // by the id of the request that executed the cell
      this.known = new Set(); // the cells that this page has had, so that none comes back once it is deleted
      this.heardUntil = 0; // the kernel's time of its latest message, in seconds
      this.style = document.head.appendChild(element("style", {}));
      this.setLive(null);
      this.becomeSaver();
      context.disposed.connect(() => this.style.remove());
      context.ready.then(() => this.start());
    }

    get kernel() {
      return this.context.sessionContext.session?.kernel;
    }

    widgetsOf(id) {
      const panels = this.tracker.filter((panel) => panel.context === this.context);
      return panels.flatMap((panel) => panel.content.widgets.filter((widget) => widget.model.id === id));
    }

    futuresOf(id) {
      return this.widgetsOf(id).flatMap((widget) => widget.outputArea?.future ?? []);
    }

    // Of several tabs only the oldest autosaves what it adopts, or each would find the file changed by another.
    becomeSaver() {
      this.isSaver = !navigator.locks;
      const disposed = new Promise((resolve) => this.context.disposed.connect(() => resolve()));
      navigator.locks?.request(`nbddp ${this.context.path}`, () => {
        this.isSaver = true;
        return disposed;
      });
    }

    start() {
      const session = this.context.sessionContext;
      session.iopubMessage.connect((_, message) => this.hear(message));
      session.kernelChanged.connect(() => {
        this.heardUntil = 0;
        this.onKernelLost();
        this.onConnection();
      });
      session.connectionStatusChanged.connect(() => this.onConnection());
      session.statusChanged.connect((_, status) => /restarting|dead|terminating/.test(status) && this.onKernelLost());
      this.onConnection();
    }

    // A live view says that it is old once its animation has ended. Only those of a connected kernel get to play it.
    setLive(session) {
      if (session === this.session) return;
      this.session = session;
      const others = session ? `:not([data-session="${CSS.escape(session)}"])` : "";
      this.style.textContent = `[data-nbddp="${this.number}"] .nbddp-live${others} > * { animation: none !important }`;
    }

    onKernelLost() {
      this.setLive(null);
      for (const each of this.adopted.values()) {
        if (!each.isOver) each.cell.executionState = "idle";
        each.dispose();
      }
      this.adopted.clear();
    }

    onConnection() {
      const { kernel, context } = this;
      if (kernel?.connectionStatus !== "connected") return this.setLive(null);
      const saved = Date.parse(context.contentsModel.last_modified) / 1000;
      // After a lost connection the file is no guide, since it may have been saved without what was lost.
      const since = this.heardUntil || saved;
      const cells = codeCells(context.model).filter(showsLiveView).map((cell) => cell.id);
      this.request = `nbddp-${Math.random().toString(36).slice(2)}`;
      this.hasGap = true; // until nbddp has been heard, which a kernel may never import
      const header = { msg_id: this.request, session: kernel.clientId, username: "", date: new Date().toISOString() };
      Object.assign(header, { msg_type: "kernel_info_request", version: "5.3", nbddp: { since, cells } });
      kernel.sendControlMessage({ channel: "control", header, parent_header: {}, metadata: {}, content: {}, buffers: [] });
    }

    hear({ header, parent_header: parent, content }) {
      const kind = header.msg_type;
      if (kind === "nbddp_cells") {
        const isAnswer = parent.msg_id === this.request;
        if (parent.msg_id && !isAnswer) return; // to another page
        this.hasGap = false;
        this.setLive(header.session);
        this.write(() => content.cells.forEach((kept) => this.adopt(kept, isAnswer)));
      } else if (kind === "update_display_data" || this.adopted.has(parent.msg_id)) {
        this.write(() => this.pass(kind, parent.msg_id, content));
      }
      if (kind === "update_display_data") this.setLive(header.session);
      if (!this.hasGap) this.heardUntil = Date.parse(header.date) / 1000 || this.heardUntil;
    }

    write(change) {
      const { model } = this.context;
      const wasDirty = model.dirty;
      change();
      if (!this.isSaver) model.dirty = wasDirty;
    }

    pass(kind, request, content) {
      for (const [id, each] of this.adopted) {
        const isFor = kind === "update_display_data" ? each.displays.has(content.transient?.display_id) : id === request;
        if (isFor && each.isOver) this.drop(id);
        else if (isFor) each.apply(kind, content);
      }
    }

    drop(request) {
      this.adopted.get(request).dispose();
      this.adopted.delete(request);
    }

    // `hasGap` says that this page may have missed messages, also of a cell that it ran itself.
    adopt(kept, hasGap) {
      const cell = this.find(kept);
      if (!cell) return;
      this.known.add(kept.cell);
      const sent = this.futuresOf(cell.id).map((future) => future.msg.header);
      const isOwn = sent.some((header) => header.msg_id === kept.header.msg_id);
      const isSuperseded = !isOwn && sent.some((header) => Date.parse(header.date) > Date.parse(kept.header.date));
      if (isSuperseded || (isOwn && !hasGap)) return;
      for (const [request, each] of this.adopted) if (each.id === cell.id) this.drop(request);
      this.adopted.set(kept.header.msg_id, new AdoptedCell(this, cell, kept));
    }

    // The cell of an execution. One that was never saved is put back, at the end.
    find({ cell: id, source }) {
      const { model } = this.context;
      const cells = codeCells(model);
      const hasSource = (cell) => cell.sharedModel.getSource() === source;
      const byId = cells.find((cell) => cell.id === id);
      // The kernel may serve another notebook too, such as a copy with the same ids, or a console.
      const sessions = [...this.app.serviceManager.sessions.running()];
      const isShared = sessions.filter((session) => session.kernel?.id === this.kernel.id).length > 1;
      if (isShared) return byId && (hasSource(byId) || this.known.has(id)) ? byId : null;
      if (this.known.has(id) || [...model.cells].some((cell) => cell.id === id)) return byId;
      // Before nbformat 4.5 a file has no ids, so its cells get new ones whenever it is opened.
      const bySource = model.nbformatMinor < 5 && cells.find(hasSource);
      if (bySource) return bySource;
      const last = model.cells.length - 1;
      const at = last >= 0 && !model.cells.get(last).sharedModel.getSource() ? last : last + 1;
      model.sharedModel.insertCell(at, { cell_type: "code", id, source, metadata: {} });
      return model.cells.get(at);
    }
  }

  function activate(app, tracker) {
    const footer = ".nbddp-footer { margin: 4px 0 4px calc(var(--jp-cell-prompt-width) + 6px); overflow-x: auto }";
    document.head.append(element("style", {}, footer));
    const notebooks = new WeakMap();
    function add(panel) {
      const { context } = panel;
      if (context.model.collaborative) return; // every collaborator's page would write the same outputs
      if (!notebooks.has(context)) notebooks.set(context, new Notebook(app, tracker, context));
      panel.node.dataset.nbddp = notebooks.get(context).number;
    }
    tracker.forEach(add);
    tracker.widgetAdded.connect((_, panel) => add(panel));
  }

  // JupyterLab loads an extension as a container of webpack's module federation, which is just these two functions.
  let shared;
  (window._JUPYTERLAB ??= {}).nbddp = {
    init(scope) {
      shared = scope;
    },
    async get() {
      const versions = Object.values(shared["@jupyterlab/notebook"]);
      const { INotebookTracker } = (await (versions.find((each) => each.loaded) ?? versions[0]).get())();
      const plugin = { id: "nbddp:cells", autoStart: true, requires: [INotebookTracker], activate };
      return () => ({ __esModule: true, default: plugin });
    },
  };
})();
