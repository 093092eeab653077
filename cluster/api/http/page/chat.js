// The chat box streams a reply and marks its accepted draft tokens.
const REPLY_TOKENS = 2048;
const messages = [];
let running = null; // While a reply streams, this is its AbortController.

async function* serverSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (partialLine + piece.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

// Stream one reply and return its timings. The request asks for log-probabilities, which carry each token's bytes.
async function stream(reply, answer, signal) {
  const request = { messages, stream: true, logprobs: true, return_token_ids: true, max_tokens: REPLY_TOKENS };
  const response = await fetch(route("v1/chat/completions"), {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(request),
    signal,
  });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error?.message ?? `HTTP ${response.status}`);
  const decoder = new TextDecoder(); // A character may span tokens.
  for await (const { error, choices, timings } of serverSentEvents(response)) {
    if (error) throw new Error(error.message);
    for (const { delta, logprobs, drafted, finish_reason: finish } of choices) {
      answer.content += delta.content ?? "";
      const tokens = logprobs?.content ?? [];
      const textTokens = finish === "stop" ? tokens.slice(0, -1) : tokens; // The stop token is not part of the text.
      const spans = textTokens.map((token, index) => {
        const text = decoder.decode(new Uint8Array(token.bytes), { stream: true });
        return element("span", drafted[index] ? "drafted" : "", text);
      });
      withAutoScroll(() => reply.append(...spans));
    }
    if (timings) return timings;
  }
  throw new Error("The reply was cut off.");
}

function withAutoScroll(change) {
  const log = byId("log");
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function describe(timings) {
  const drafts = timings.draft_n ? `, ${timings.draft_n_accepted} of ${timings.draft_n} drafted accepted` : "";
  return `${timings.predicted_n} tokens at ${speed(timings.predicted_per_second)} a second${drafts}`;
}

async function send(content) {
  const reply = element("p", "assistant");
  const footer = element("p", "quiet");
  const answer = { role: "assistant", content: "" };
  messages.push({ role: "user", content });
  byId("log").append(element("p", "user", content), reply, footer);
  byId("log").scrollTop = byId("log").scrollHeight;
  running = new AbortController();
  byId("send").textContent = "Stop";
  byId("clear").disabled = true;
  try {
    const timings = await stream(reply, answer, running.signal);
    withAutoScroll(() => footer.append(describe(timings)));
  } catch (error) {
    footer.classList.toggle("bad", !running.signal.aborted);
    withAutoScroll(() => footer.append(running.signal.aborted ? "Stopped." : error.message));
  }
  if (answer.content) messages.push(answer);
  else messages.pop(); // A refused message must not stay in the history, or it would fail every later turn.
  running = null;
  byId("send").textContent = "Send";
  byId("clear").disabled = false;
}

byId("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("message").value.trim();
  if (running) running.abort();
  else if (content) {
    byId("message").value = "";
    send(content);
  }
});

byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("chat").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  messages.length = 0;
  byId("log").replaceChildren();
});
