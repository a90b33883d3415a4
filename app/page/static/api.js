// Every request that the page makes. Addresses are relative, so that any proxy will do.

export class Unreachable extends Error {
  message = "The server does not answer.";
}

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

// A seed may have more digits than a JavaScript number.
const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && value >= 2 ** 53 ? (context?.source ?? value) : value,
  );

function failure(status, body) {
  if (status === 401) location.reload(); // which brings the login form
  try {
    return new Refusal(status, JSON.parse(body).error.message);
  } catch {
    // Not our server's words: the network, or a proxy.
    return !status || status > 501 ? new Unreachable() : new Refusal(status, `The server answered ${status}.`);
  }
}

// XMLHttpRequest, because fetch cannot report an upload's progress.
function send(method, path, { body, type = "text", timeout = 0, signal, onProgress, idempotencyKey }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = Object.assign(new XMLHttpRequest(), { responseType: type, timeout });
    request.open(method, path);
    if (typeof body === "string") request.setRequestHeader("Content-Type", "application/json");
    if (idempotencyKey) request.setRequestHeader("Idempotency-Key", idempotencyKey);
    if (onProgress) request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    signal?.addEventListener("abort", () => request.abort());
    request.onloadend = async () => {
      if (request.status >= 200 && request.status < 300) return resolve(request.response);
      reject(
        failure(request.status, request.response instanceof Blob ? await request.response.text() : request.response),
      );
    };
    request.send(body);
  });
}

export const call = async (method, path) => parse(await send(method, path, { timeout: 20_000 }));
// With no time limit, since the server may have an hour of audio to read.
export const post = async (path, body, options) =>
  parse(await send("POST", path, { body: body instanceof Blob ? body : JSON.stringify(body), ...options }));
export const put = (path, body, options) => send("PUT", path, { body, ...options });

export const videoUrl = (job) => `v1/videos/${job.id}/content`;
export const thumbnailUrl = (job) => `${videoUrl(job)}?variant=thumbnail`;
export const download = (job, role) => send("GET", `${videoUrl(job)}?variant=${role}`, { type: "blob" });
export const downloadVoice = (name) => send("GET", `page/voice?name=${encodeURIComponent(name)}`, { type: "blob" });

// Not crypto.randomUUID, which a page on plain HTTP lacks.
export const randomKey = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) => byte.toString(16).padStart(2, "0")).join("");
