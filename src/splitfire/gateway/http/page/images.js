// Takes the images that are chosen, pasted or dropped for the prompt, and shows each as a thumbnail.
// A thumbnail's source is the data URL that is sent, so the form holds all the state, and signing out forgets it.

const TEXT_ONLY = "This model reads no images: it has no vision tower, or is served with --language-model-only.";
const SIGNATURES = { png: /^\x89PNG/, jpeg: /^\xff\xd8\xff/, webp: /^RIFF.{4}WEBP/s, gif: /^GIF8/ };

let maxImageBytes = 0; // The gateway's limit for one file, or 0 if its model reads no images.
let adding = Promise.resolve(); // ends when every file that has been given so far is in the form

function dataUrlOf(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

// Returns a file's thumbnail, or throws the words that follow its name in a refusal. The format is told by the bytes.
async function thumbnailOf(file) {
  const refuse = (reason) => () => Promise.reject(new Error(reason));
  const unreadable = refuse("cannot be read: give an image file that you may open.");
  const start = String.fromCharCode(...new Uint8Array(await file.slice(0, 12).arrayBuffer().catch(unreadable)));
  const format = Object.keys(SIGNATURES).find((name) => SIGNATURES[name].test(start));
  if (!format) throw new Error("is not a PNG, JPEG, WebP or GIF image: save it as one of those.");
  if (file.size > maxImageBytes) throw new Error(`is over the limit of ${maxImageBytes / 2 ** 20} MiB: scale it down.`);

  const image = Object.assign(make("img"), { alt: file.name, title: file.name });
  const loaded = new Promise((resolve, reject) => Object.assign(image, { onload: resolve, onerror: reject }));
  image.src = await dataUrlOf(new Blob([file], { type: `image/${format}` })).catch(unreadable);
  await loaded.catch(refuse("is damaged: save it again."));

  const remove = Object.assign(make("button", "quiet", "×"), { type: "button", ariaLabel: `Remove ${file.name}` });
  const thumbnail = make("li", "", image, remove);
  remove.addEventListener("click", () => {
    thumbnail.remove();
    $("#prompt").focus();
  });
  return thumbnail;
}

// Says whether the model reads images, and tells the user if it does not.
function checkReadsImages() {
  setText($("#image-problem"), maxImageBytes ? "" : TEXT_ONLY);
  return maxImageBytes > 0;
}

function addImages(files) {
  $("#prompt").focus();
  if (!checkReadsImages()) return;
  // These are found now, so that a file that is still being read at signing out does not reach the next key's form.
  const list = $("#images");
  const problem = $("#image-problem");
  for (const file of files) {
    adding = adding.then(() => thumbnailOf(file)).then(
      (thumbnail) => list.append(thumbnail),
      (error) => problem.append(`${file.name} ${error.message} `),
    );
  }
}

// Returns the data URLs of a form's images, once those that are still being read have arrived.
async function imagesIn(form) {
  await adding;
  return [...form.querySelectorAll("#images img")].map((image) => image.src);
}

const bringsFiles = (transfer) => !$("main").hidden && transfer?.types.includes("Files");

document.addEventListener("click", (event) => {
  if (event.target.id === "choose" && checkReadsImages()) $("#files").click();
});
document.addEventListener("change", (event) => {
  if (event.target.id !== "files") return;
  addImages([...event.target.files]);
  event.target.value = ""; // Otherwise the same file could not be chosen again.
});
document.addEventListener("paste", (event) => {
  const clipboard = event.clipboardData;
  if (!bringsFiles(clipboard)) return;
  // An office program copies text along with a picture of it. A copied image has no text, or only its address.
  const text = clipboard.getData("text/plain").trim();
  if (clipboard.types.includes("text/html") && text && !/^https?:\S+$/.test(text)) return;
  event.preventDefault();
  addImages([...clipboard.files]);
});
// The whole page takes a drop, because the browser would leave the page for a file that just misses the form.
document.addEventListener("dragover", (event) => {
  if (!bringsFiles(event.dataTransfer)) return;
  event.preventDefault();
  $("#try").classList.add("target");
});
document.addEventListener("dragleave", () => $("#try").classList.remove("target"));
document.addEventListener("drop", (event) => {
  if (!bringsFiles(event.dataTransfer)) return;
  event.preventDefault();
  $("#try").classList.remove("target");
  addImages([...event.dataTransfer.files]);
});
