// Runs in the page with each live view of a run, and with its Stop button. `lab.py` says why.
function (element, role, key, kernel) {
  const settings = document.getElementById("jupyter-config-data");
  if (!settings) return;
  const config = JSON.parse(settings.textContent);

  function connect(content, onMessage) {
    const session = `nbddp-${Math.random().toString(36).slice(2)}`;
    const base = config.wsUrl || new URL(config.baseUrl, location.href).href.replace(/^http/, "ws");
    const token = config.token ? `&token=${encodeURIComponent(config.token)}` : "";
    const socket = new WebSocket(`${base.replace(/\/$/, "")}/api/kernels/${kernel}/channels?session_id=${session}${token}`);
    const header = {msg_id: session, session, username: "", msg_type: "nbddp_request", version: "5.3"};
    socket.onopen = () => socket.send(JSON.stringify({channel: "control", header, parent_header: {}, metadata: {}, content}));
    socket.onmessage = (event) => typeof event.data === "string" && onMessage(JSON.parse(event.data), socket);
    return socket;
  }

  if (role === "button") {
    const button = element.appendChild(document.createElement("button"));
    button.className = "jp-mod-styled jp-mod-reject";
    button.style.cssText = "color: white; height: 26px; line-height: 26px; padding: 0 18px; cursor: pointer";
    button.textContent = element.dataset.label;
    button.onclick = () => connect({key, stop: true}, (message, socket) => message.channel === "control" && socket.close());
    return;
  }

  // While the page itself applies the updates, each view soon has a successor.
  const drawn = (window.nbddpDrawn ||= {});
  const isUpdate = Date.now() - drawn[key] < 2000;
  drawn[key] = Date.now();
  if (isUpdate) return;
  setTimeout(() => {
    if (!element.isConnected) return;
    function show(html, running) {
      if (html) element.innerHTML = html;
      if (!running) document.getElementById(`nbddp-${key}`)?.remove();
    }
    const socket = connect({key}, ({header, content}) => {
      if (!element.isConnected) return socket.close();
      if (header.msg_type === "nbddp_reply") {
        show(content.html, content.running);
        if (!content.live) socket.close();
      } else if (header.msg_type === "update_display_data" && content.transient.display_id === key) {
        const html = content.data["text/html"];
        show(html, html.startsWith('<div data-running="True"'));
        if (!html.startsWith("<div data-running")) socket.close();
      }
    });
    // The kernel is gone, and the view stays as it was saved.
    socket.onerror = () => show(null, false);
  }, 1500);
}
