// Polls the gateway with the tab's API key, and says what state the server is in.

const POLL_MS = 2000;
const PATIENCE_MS = 8000; // A poll is aborted after this long.
const KEY_ITEM = "splitfire key";
const MOST_KEY_BYTES = 8000; // The gateway reads no header that is much longer.
const BLANK_MAIN = $("main").cloneNode(true);

let key = sessionStorage.getItem(KEY_ITEM); // A key is stored only once the gateway has accepted it.
let timer, polling, heardAt;
let isServing = true;

function show(view, tone, state, notice = "") {
  $("main").hidden = view !== "main";
  $("#login").hidden = view !== "login";
  $("#forget").hidden = view === "login" || !key;
  $("#state").className = `pill ${tone}`;
  setText($("#state"), state);
  setText($("#notice"), notice);
  $("#notice").hidden = !notice;
  document.title = `${state} · splitfire`;
}

// Returns a few words for each thing that is wrong with a server that still serves.
function troubles({ workers = [], departed = [], recent }) {
  const { refused, failed } = countEndings(recent?.statuses ?? {});
  return [
    [departed.filter((one) => !one.drained && !one.replaced).length, "worker", "lost"],
    [workers.filter((one) => !one.healthy).length, "worker", "down"],
    [new Set(workers.flatMap((one) => one.tiers_down)).size, "cache tier", "down"],
    [refused, "request", "refused"],
    [failed, "request", "failed"],
  ]
    .filter(([count]) => count)
    .map(([count, thing, fate]) => `${counted(count, thing)} ${fate}`);
}

function draw(data) {
  const found = troubles(data);
  if (data.stopping) show("main", "bad", "Shutting down", "This gateway is stopping. Send new requests to another.");
  else if (!data.healthy) show("main", "bad", "Not serving", "New requests get 503, because no worker takes them.");
  else show("main", found.length ? "warn" : "good", ["Serving", ...found].join(", "));
  if (data.healthy && !isServing) setText($("#failure"), ""); // An error from the outage no longer holds.
  isServing = data.healthy;
  maxImageBytes = data.images ? data.max_image_bytes : 0;
  $("main").classList.remove("stale");
  setText($("#model"), `${data.model} · context ${exact(data.context)}`);
  setText($("#forget"), `Sign out ${data.key}`);
  $("#forget").hidden = !data.key;
  document.querySelectorAll(".fleet").forEach((part) => (part.hidden = !data.workers));
  if (data.workers) {
    drawRecent(data.recent, data.open);
    drawWorkers(data.workers, data.departed);
  }
  drawMisses(data.misses);
  drawUsage(data.usage, data.statuses);
}

// Forgets the key and everything that was shown or asked with it, and asks for another.
function signOut(refusal) {
  clearTimeout(timer);
  polling = undefined;
  trial?.abort();
  sessionStorage.removeItem(KEY_ITEM);
  key = null;
  heardAt = undefined;
  polls = [];
  $("main").replaceWith(BLANK_MAIN.cloneNode(true));
  setText($("#model"), "");
  setText($("#forget"), "Sign out");
  show("login", "faint", "Locked");
  setText($("#refusal"), refusal);
  $("#key").focus();
}

function fitsInHeader(text) {
  return /^[^\x00-\x1f\x7f]+$/.test(text) && new TextEncoder().encode(text).length <= MOST_KEY_BYTES;
}

// Returns the Authorization header. A header holds bytes, so a key that is not ASCII is sent as UTF-8.
function headers() {
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

// Returns the status and the JSON body of the figures' route. Either is undefined if it did not arrive.
// URLs are relative, so that the page works behind a proxy that adds a prefix.
async function fetchFigures() {
  const options = { headers: headers(), signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch("dashboard/data", options).catch(() => undefined);
  return [response?.status, await response?.json().catch(() => undefined)];
}

// Fetches the figures, draws them and schedules the next poll.
async function poll() {
  clearTimeout(timer);
  if (key !== null && !fitsInHeader(key)) {
    return signOut("That is not a key: it is blank, is too long or has a control character. Copy it again.");
  }
  const own = (polling = fetchFigures());
  const [status, body] = await own;
  if (own !== polling) return; // A later poll has taken over, or the user has signed out.
  const wasAccepted = key === sessionStorage.getItem(KEY_ITEM);
  if (status === 401) {
    return signOut(!key ? "" : wasAccepted ? "The server no longer accepts your key." : "That key is wrong.");
  }
  if (status === 403 && body?.error) return signOut(`${body.error.message} The dashboard needs another key.`);
  if (status === 200 && body) {
    if (key) sessionStorage.setItem(KEY_ITEM, key);
    heardAt = new Date();
    timer = setTimeout(poll, POLL_MS);
    return draw(body);
  }
  const problem = status && status !== 200 ? `answers with status ${status}` : "does not answer";
  if (!wasAccepted) return signOut(`The key could not be checked: the gateway ${problem}.`);
  timer = setTimeout(poll, POLL_MS);
  isServing = false;
  const age = heardAt ? ` These figures are from ${moment(heardAt)}.` : "";
  show(heardAt && "main", "bad", "Unreachable", `The gateway ${problem}; trying again.${age}`);
  $("main").classList.add("stale");
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  $("#key").value = "";
  setText($("#refusal"), "");
  poll();
});
$("#forget").addEventListener("click", () => signOut(""));
// A browser slows the timers of a tab that is out of sight.
document.addEventListener("visibilitychange", () => {
  if (!document.hidden && heardAt) poll();
});
poll();
