// These panels list the models, with buttons that load and unload them, and the recent requests.
const pending = new Set(); // This page waits for these models to load or unload.

function button(label, action, model, className) {
  const node = element("button", className, label);
  Object.assign(node.dataset, { action, model });
  return node;
}

function showModels({ model: shown, models }) {
  const rows = models.map(({ id, status, requests }) => {
    const name = button(id, "show", id, "name");
    name.setAttribute("aria-pressed", id === shown);
    const action = status.value === "loaded" || status.value === "unloading" ? "unload" : "load";
    const toggle = button(action === "load" ? "Load" : "Unload", action, id, "plain");
    toggle.disabled = pending.has(id) || status.value === "loading" || status.value === "unloading";
    const failed = status.failed && status.value !== "loading";
    const cells = [
      element("td", "", name, ...(failed ? [element("p", "bad cause", status.error)] : [])),
      element("td", failed ? "bad" : status.value === "loaded" ? "good" : "", failed ? "failed" : status.value),
      element("td", "number", requests || ""),
      element("td", "number", toggle),
    ];
    return keyed(id, element("tr", "", ...cells));
  });
  update(byId("models"), ...rows);
}

byId("models").addEventListener("click", async (event) => {
  const { action, model } = event.target.dataset;
  if (!action) return;
  if (action !== "unload") view.chosen = model;
  if (action !== "show") {
    pending.add(model);
    showModels(view.status);
    update(byId("models-notice"));
    try {
      await post(`models/${action}`, { model });
    } catch (error) {
      // The model's own row shows why it failed to load.
      if (error.cause?.code !== "model_load_failed") update(byId("models-notice"), error.message);
    }
    pending.delete(model);
  }
  refresh();
});

function showRequests({ recent_requests: requests }) {
  const figure = (value, format) => element("td", "number", value === null ? "" : format(value));
  const rows = requests.map((request) => {
    const isGood = request.status === 200 && !request.finish?.includes("error");
    const cells = [
      element("td", "", new Date(request.time).toLocaleTimeString("en", { hourCycle: "h23" })),
      element("td", "", request.model ?? ""),
      element("td", "", request.path),
      element("td", isGood ? "" : "bad", `${request.status} ${request.error ?? request.finish ?? ""}`),
      figure(request.prompt_tokens, integer),
      figure(request.cached_tokens, integer),
      figure(request.generated_tokens, integer),
      figure(request.first_token_ms, (milliseconds) => duration(milliseconds / 1000)),
      figure(request.tokens_per_second, speed),
      figure(request.draft_acceptance, percent),
    ];
    const row = keyed(request.id, element("tr", "", ...cells));
    row.title = request.id;
    return row;
  });
  update(byId("recent"), ...rows);
}
