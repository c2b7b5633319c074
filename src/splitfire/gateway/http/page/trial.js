// Sends the prompt that is tried from the page, shows its answer as it streams, and says why the answer ended.

const TRIAL_TOKENS = 512; // the longest answer
const FOLLOW_PIXELS = 24; // The answer box follows the stream unless the reader has scrolled up by more than this.

let trial; // aborts the answer that is streaming

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  for (let rest = "", part; !(part = await read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

async function ask(prompt, imageUrls, signal) {
  const settings = { max_tokens: TRIAL_TOKENS, stream: true, stream_options: { include_usage: true } };
  const post = (route, body) =>
    fetch(route, {
      method: "POST",
      signal,
      headers: { ...headers(), "Content-Type": "application/json" },
      body: JSON.stringify({ ...body, ...settings }),
    }).catch(() => Promise.reject(new Error("The gateway does not answer.")));
  const problem = async (response) => (await response.json().catch(() => null))?.error?.message ?? "";

  const images = imageUrls.map((url) => ({ type: "image_url", image_url: { url } }));
  const content = images.length ? [...images, { type: "text", text: prompt }] : prompt;
  let response = await post("v1/chat/completions", { messages: [{ role: "user", content }] });
  if (!images.length && response.status === 400 && (await problem(response.clone())).includes("no chat template")) {
    response = await post("v1/completions", { prompt });
  }
  if (response.ok) return response;
  const { status } = response;
  const wait = response.headers.get("Retry-After");
  const error = new Error((await problem(response)) + (wait ? ` The server asks for a wait of ${wait} s.` : ""));
  throw Object.assign(error, { ending: `${isRefusal(status) ? "Refused" : "Failed"} with status ${status}` });
}

function describeFinish(reason, tokens) {
  if (reason === "stop") return "The model ended its answer.";
  if (reason !== "length") return `Ended with the reason ${reason}.`;
  if (tokens < TRIAL_TOKENS) return "Cut off, because the context is full.";
  return `Cut off at this page's limit of ${TRIAL_TOKENS} tokens.`;
}

// Shows an answer as it streams, and returns the words for its ending. `part` finds an element of the form.
async function showAnswer(response, part, elapsed) {
  const box = part("#reply");
  let first, reason, tokens;
  for await (const { error, usage, choices: [choice] = [] } of events(response)) {
    if (error) throw new Error(error.message);
    const reasoning = choice?.delta?.reasoning_content;
    const text = choice?.delta?.content ?? choice?.text;
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight <= FOLLOW_PIXELS;
    if (reasoning) part("#reasoning").append(reasoning);
    if (text) part("#answer").append(text);
    if (follows) box.scrollTop = box.scrollHeight;
    reason ??= choice?.finish_reason;
    if (reasoning || text || reason) first ??= elapsed();
    if (usage) {
      tokens = usage.completion_tokens;
      const made = `${counted(tokens, "token")} in ${elapsed()}`;
      const cached = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} cached`;
      setText(part("#timing"), `first token ${first} · ${made} · ${cached}`);
    }
  }
  return describeFinish(reason, tokens);
}

// Everything is written to `form`. Signing out takes that off the page, so the next key never sees a late token.
async function tryPrompt(form) {
  const part = (selector) => form.querySelector(selector);
  for (const name of ["#reasoning", "#answer", "#ending", "#failure", "#image-problem", "#timing"]) {
    setText(part(name), "");
  }
  trial = new AbortController();
  setText(part("#send"), "Stop");
  const started = performance.now();
  const elapsed = () => duration((performance.now() - started) / 1000);
  try {
    const response = await ask(part("#prompt").value, await imagesIn(form), trial.signal);
    setText(part("#ending"), await showAnswer(response, part, elapsed));
  } catch (error) {
    if (trial.signal.aborted) {
      setText(part("#ending"), "Stopped by you.");
    } else {
      setText(part("#ending"), `${error.ending ?? "Ended by an error"} at ${moment(new Date())}.`);
      setText(part("#failure"), error.message);
      poll(); // The error may mean that the key is revoked, or that the server is down.
    }
  }
  trial = undefined;
  setText(part("#send"), "Send");
}

// The document listens for the form's events, because signing out replaces the form.
document.addEventListener("submit", (event) => {
  if (event.target.id !== "try") return;
  event.preventDefault();
  if (!trial) tryPrompt(event.target);
});
document.addEventListener("click", (event) => {
  if (event.target.id !== "send" || !trial) return;
  event.preventDefault();
  trial.abort();
});
document.addEventListener("keydown", (event) => {
  if (event.target.id !== "prompt" || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
