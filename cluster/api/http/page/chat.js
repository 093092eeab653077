// The chat box streams a reply and marks its accepted draft tokens.
const REPLY_TOKENS = 2048;
const PICTURE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const messages = []; // The model sees these, and the log shows exactly these.
let pictures = []; // These data URLs wait to be sent with the next message.
let running = null; // While a reply streams, this is its AbortController.

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  const lost = () => Promise.reject(new Error("The connection broke during the reply. The server may have stopped."));
  for (let piece; !(piece = await reader.read().catch(lost)).done; ) {
    const lines = (partialLine + piece.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Stream one reply and return how it ended. The request asks for log-probabilities, which carry each token's bytes.
async function stream(reply, answer, signal) {
  const options = { stream: true, logprobs: true, return_token_ids: true, max_tokens: REPLY_TOKENS };
  const response = await post("v1/chat/completions", { model: view.chosen, messages, ...options }, signal);
  let reason = null;
  const decoder = new TextDecoder(); // A character may span tokens.
  for await (const { error, choices, timings } of serverSentEvents(response)) {
    if (error) throw new Error(error.message);
    for (const { delta, logprobs, drafted, finish_reason: finish } of choices) {
      answer.content += delta.content ?? "";
      if (delta.reasoning_content) answer.reasoning_content = (answer.reasoning_content ?? "") + delta.reasoning_content;
      reason = finish ?? reason;
      const tokens = logprobs?.content ?? [];
      const textTokens = finish === "stop" ? tokens.slice(0, -1) : tokens; // The stop token is not part of the text.
      const spans = textTokens.map((token, index) => {
        const text = decoder.decode(new Uint8Array(token.bytes), { stream: true });
        return element("span", drafted[index] ? "drafted" : "", text);
      });
      withAutoScroll(() => reply.append(...spans));
    }
    if (timings) return { timings, reason };
  }
  throw new Error("The reply was cut off. The server may have stopped.");
}

// Make a change, and scroll the page if that has pushed the message box and its buttons off the screen.
function keepingChatInView(change) {
  const { top, bottom } = byId("chat").getBoundingClientRect();
  change();
  const isInUse = running || byId("chat").contains(document.activeElement);
  if (isInUse && top >= 0 && bottom <= innerHeight + 1) byId("chat").scrollIntoView({ block: "nearest" });
}

function withAutoScroll(change) {
  const log = byId("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  keepingChatInView(change);
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function describe(timings) {
  const drafts = timings.draft_n ? `, ${timings.draft_n_accepted} of ${timings.draft_n} drafted accepted` : "";
  return `${timings.predicted_n} tokens at ${speed(timings.predicted_per_second)} a second${drafts}`;
}

function clearButton() {
  const node = element("button", "plain", "Clear the chat");
  node.addEventListener("click", clear);
  return node;
}

function ending({ timings, reason }) {
  if (reason !== "length") return [describe(timings)];
  if (timings.predicted_n >= REPLY_TOKENS) return [`${describe(timings)}. The reply was cut at this page's limit.`];
  return [`${describe(timings)}. `, element("span", "bad", "The context is full, so the reply was cut."), clearButton()];
}

function refusal(error) {
  if (error.cause?.code !== "context_length_exceeded") return [error.message];
  const limit = `the model's context of ${integer(error.cause.n_ctx)} tokens`;
  return messages.length ? [`The chat no longer fits ${limit}.`, clearButton()] : [`The message does not fit ${limit}.`];
}

function picture(url) {
  return Object.assign(document.createElement("img"), { src: url, alt: "a pasted picture" });
}

function setDraft(text, urls) {
  const box = byId("message");
  if (box.value !== text) box.value = text;
  pictures = urls;
  const buttons = urls.map((url, index) => {
    const remove = Object.assign(element("button", "plain", picture(url)), { title: "Remove this picture" });
    remove.addEventListener("click", () => setDraft(box.value, pictures.toSpliced(index, 1)));
    return remove;
  });
  withAutoScroll(() => byId("pictures").replaceChildren(...buttons));
  fitMessageBox();
}

function fitMessageBox() {
  const box = byId("message");
  withAutoScroll(() => {
    box.style.height = "";
    box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  });
}

function setNotice(...parts) {
  withAutoScroll(() => byId("notice").replaceChildren(...parts));
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  for (const each of [byId("clear"), ...byId("log").querySelectorAll("button")]) each.disabled = Boolean(running);
}

async function send(text, urls) {
  const question = element("p", "user", ...urls.map(picture), text);
  const reply = element("p", "assistant");
  const footer = element("p", "quiet");
  const answer = { role: "assistant", content: "" };
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  view.chosen ??= view.status?.model ?? null; // Another client's requests must not change the model in mid-chat.
  messages.push({ role: "user", content: urls.length ? parts : text });
  setNotice();
  setRunning(new AbortController());
  byId("log").append(question, reply, footer);
  byId("log").scrollTop = byId("log").scrollHeight;
  byId("chat").scrollIntoView({ block: "nearest" });
  try {
    const end = await stream(reply, answer, running.signal);
    messages.push(answer);
    withAutoScroll(() => footer.append(...ending(end)));
  } catch (error) {
    const wasStopped = running.signal.aborted;
    if (reply.textContent) {
      messages.push(answer);
      footer.classList.toggle("bad", !wasStopped);
      withAutoScroll(() => footer.append(wasStopped ? "Stopped." : error.message));
    } else {
      // A refused message must not stay in the history, or it would fail every later turn.
      messages.pop();
      for (const node of [question, reply, footer]) node.remove();
      setDraft([text, byId("message").value].filter(Boolean).join("\n"), [...urls, ...pictures]);
      if (!wasStopped) setNotice(...refusal(error));
    }
  }
  setRunning(null);
}

function clear() {
  messages.length = 0;
  byId("log").replaceChildren();
  setNotice();
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const [text, urls] = [byId("message").value.trim(), pictures];
  if (running) running.abort();
  else if (text || urls.length) {
    setDraft("", []);
    send(text, urls);
  }
});

// Send turns into Stop and back, so the second click of a double click would undo the first.
byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());

byId("message").addEventListener("input", fitMessageBox);

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("chat").requestSubmit();
});

byId("message").addEventListener("paste", async (event) => {
  const { files, types } = event.clipboardData;
  // An office program copies text together with a picture of it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  const wasLoaded = view.status?.load.parallel > 0; // Until then, the server does not know what the model takes.
  if (wasLoaded && !view.status.images) return setNotice("This model takes no pictures.");
  if (![...files].every(({ type }) => PICTURE_TYPES.includes(type))) return setNotice("Paste a PNG, JPEG, WebP or GIF picture.");
  try {
    const urls = await Promise.all([...files].map(dataUrl));
    setDraft(byId("message").value, [...pictures, ...urls]);
    setNotice();
  } catch {
    setNotice("The picture could not be read.");
  }
});

byId("clear").addEventListener("click", clear);

poll();
