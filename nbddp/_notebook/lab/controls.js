// Runs in the page, below each live view. It draws the Stop button. Where nbddp's extension is not installed, it also
// notices when the page no longer gets the cell's output, and then shows a copy that it keeps up by itself.
// The lines are joined for sending, so a comment needs a line of its own.
function (script) {
  const area = script.closest(".jp-OutputArea");
  const settings = document.getElementById("jupyter-config-data");
  if (!area || !settings || area.nbddpTimer) return;
  const config = JSON.parse(settings.textContent);

  // `copy` is on the screen only while the page's own outputs lag behind it.
  let copy = null, socket = null, request = null, clearsNext = false;
  let hasMoved = false, movedAt = Date.now(), lagsSince = 0, agesAt = 0, retryAt = 0, pause = 2000;
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const own = (selector) => all(area, selector).filter((each) => !copy?.contains(each));
  const stampOf = (views) => views.map((view) => view.dataset.taken).join();
  const isCopying = () => copy?.parentNode === area;
  let stamp = stampOf(own(".nbddp-live"));

  function ask(kernel, nbddp, onMessage) {
    const session = `nbddp-${Math.random().toString(36).slice(2)}`;
    const base = (config.wsUrl || new URL(config.baseUrl, location.href).href.replace(/^http/, "ws")).replace(/\/$/, "");
    const token = config.token ? `&token=${encodeURIComponent(config.token)}` : "";
    const opened = new WebSocket(`${base}/api/kernels/${kernel}/channels?session_id=${session}${token}`);
    const header = {msg_id: session, session, username: "", msg_type: "kernel_info_request", version: "5.3", nbddp};
    opened.onopen = () => opened.send(JSON.stringify({channel: "control", header, parent_header: {}, metadata: {}, content: {}}));
    opened.onmessage = (event) => typeof event.data === "string" && onMessage(JSON.parse(event.data), opened);
    return opened;
  }

  function drawButton(place, view) {
    const isLive = view && getComputedStyle(view.querySelector(".nbddp-old")).visibility === "hidden";
    const label = isLive && view.dataset.button;
    if (!label) return place.replaceChildren();
    const button = place.firstChild || place.appendChild(document.createElement("button"));
    if (button.textContent === label) return;
    button.className = "jp-mod-styled jp-mod-reject";
    button.style.cssText = "color: white; height: 26px; line-height: 26px; padding: 0 18px; cursor: pointer";
    button.textContent = label;
    button.title = label === "Kill" ? "End the ranks now, and lose their work" : "Stop between two iterations";
    button.onclick = () => {
      const onMessage = ({channel}, opened) => channel === "control" && opened.close();
      ask(place.dataset.kernel, {button: place.dataset.key, label}, onMessage);
    };
  }

  function fill(node, data) {
    const image = ["image/png", "image/jpeg"].find((kind) => kind in data);
    node.className = "text/html" in data ? "jp-RenderedHTMLCommon" : image ? "jp-RenderedImage" : "jp-RenderedText";
    node.innerHTML = data["text/html"] ?? (image ? `<img src="data:${image};base64,${data[image]}">` : "<pre></pre>");
    if (node.className === "jp-RenderedText") node.firstChild.textContent = data["text/plain"] ?? "";
  }

  function apply(kind, content) {
    const display = content.transient?.display_id;
    if (kind === "clear_output") {
      clearsNext = content.wait;
      if (!clearsNext) copy.replaceChildren();
    } else if (kind === "update_display_data") {
      for (const node of copy.children) if (node.display === display) fill(node, content.data);
    } else if (["stream", "error", "display_data", "execute_result"].includes(kind) || content.echo) {
      if (clearsNext) apply("clear_output", {wait: false});
      const text = (content.text ?? content.echo ?? content.traceback?.join("\n"))?.replace(/\x1b\[[0-9;]*m/g, "");
      if (kind === "stream" && copy.lastChild?.stream === content.name) return copy.lastChild.firstChild.append(text);
      const node = copy.appendChild(document.createElement("div"));
      Object.assign(node, {display, stream: kind === "stream" ? content.name : null});
      if (kind === "error" || content.name === "stderr") node.dataset.mimeType = "application/vnd.jupyter.stderr";
      fill(node, content.data ?? {"text/plain": text});
    }
  }

  function showCopy(isShown) {
    if (isShown) area.append(copy);
    else copy?.remove();
    for (const child of area.children) if (child !== copy) child.style.display = isShown ? "none" : "";
  }

  function listen({kernel, cell}) {
    request = null;
    agesAt = Date.now() + 2000;
    socket = ask(kernel, {cells: [cell]}, ({header, parent_header, content}, opened) => {
      if (opened !== socket) return;
      const kept = header.msg_type === "nbddp_cells" && content.cells.find((each) => each.cell === cell);
      if (kept) {
        [request, agesAt, pause] = [kept.header.msg_id, 0, 2000];
        copy ??= Object.assign(document.createElement("div"), {className: "nbddp-copy"});
        copy.style.cssText = "margin-left: calc(var(--jp-cell-prompt-width) + 6px); overflow-x: auto";
        apply("clear_output", {wait: false});
        for (const message of kept.messages) apply(...message);
      } else if (header.msg_type === "shutdown_reply" || /starting|dead/.test(content.execution_state)) {
        opened.close();
      } else if (request && (parent_header.msg_id === request || header.msg_type === "update_display_data")) {
        apply(header.msg_type, content);
      }
    });
    socket.onclose = ({target}) => {
      if (target !== socket) return;
      [socket, agesAt, retryAt, pause] = [null, Date.now(), Date.now() + pause, 2 * pause];
    };
  }

  function hangUp() {
    socket?.close();
    if (isCopying()) showCopy(false);
    [socket, copy, agesAt, lagsSince] = [null, null, 0, 0];
  }

  // Makes the views say at once that they are old, which they would do by themselves after some seconds.
  function age() {
    for (const view of all(area, ".nbddp-live")) view.getAnimations({subtree: true}).forEach((each) => each.finish());
  }

  function follow(place, now) {
    const views = own(".nbddp-live");
    if (stampOf(views) !== stamp) {
      [stamp, hasMoved, movedAt, retryAt] = [stampOf(views), true, now, 0];
      return hangUp();
    }
    if (!socket && now > Math.max(retryAt, movedAt + (hasMoved ? 3000 : 1000))) listen(place.dataset);
    const wasSavedLongAgo = !hasMoved && !copy && now > 1000 * views[0]?.dataset.taken + 60000;
    if (wasSavedLongAgo || (agesAt && now > agesAt)) age();
    // The page may be about to get the same message as the copy.
    lagsSince = copy && stampOf(all(copy, ".nbddp-live")) !== stamp ? lagsSince || now : 0;
    if (lagsSince && now > lagsSince + 700 && !isCopying()) showCopy(true);
  }

  area.nbddpTimer = setInterval(() => {
    const [place] = own(".nbddp-controls");
    const hasExtension = area.closest("[data-nbddp]");
    if (!place || hasExtension || !area.isConnected) hangUp();
    else follow(place, Date.now());
    if (!place) area.nbddpTimer = clearInterval(area.nbddpTimer);
    const shown = isCopying() ? copy : area;
    const isHeard = hasExtension || hasMoved || copy;
    for (const each of all(area, ".nbddp-controls")) {
      const view = shown.querySelector(`.nbddp-live[data-key="${each.dataset.key}"]`);
      drawButton(each, isHeard && shown.contains(each) && view);
    }
  }, 200);
}
