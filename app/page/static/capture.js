// Makes a file with the microphone or the webcam. Each function runs until `finished`, a promise of whether to keep it.

import { once, setText } from "./dom.js";

const FAILURES = {
  NotAllowedError: (device) => `The browser does not let this page use the ${device}: allow it in the address bar.`,
  NotFoundError: (device) => `No ${device} was found.`,
};

export async function openDevice(device) {
  if (!navigator.mediaDevices) throw new Error(`Browsers allow the ${device} only on localhost or over HTTPS.`);
  const constraints = device === "webcam" ? { video: { width: 1920, height: 1080 } } : { audio: true };
  try {
    return await navigator.mediaDevices.getUserMedia(constraints);
  } catch (error) {
    throw new Error(FAILURES[error.name]?.(device) ?? `The ${device} cannot be opened: ${error.message}.`);
  }
}

export async function recordAudio(stream, panel, finished) {
  const recorder = new MediaRecorder(stream, { audioBitsPerSecond: 128_000 });
  const recorded = once(recorder, "dataavailable"); // also when the microphone is unplugged
  const started = Date.now();
  const tick = () =>
    setText(panel.querySelector(".clock"), `Recording: ${Math.floor((Date.now() - started) / 1000)} s`);
  const timer = setInterval(tick, 200);
  tick();
  recorder.start();
  const keep = await Promise.race([finished, recorded]);
  clearInterval(timer);
  recorder.stop();
  const { data } = await recorded;
  return keep && new File([data], `microphone.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`, { type: data.type });
}

export async function takePhoto(stream, panel, finished) {
  const video = Object.assign(panel.querySelector("video"), { srcObject: stream });
  const firstFrame = once(video, "loadeddata");
  if (!(await finished)) return null;
  await firstFrame;
  const canvas = Object.assign(document.createElement("canvas"), {
    width: video.videoWidth,
    height: video.videoHeight,
  });
  canvas.getContext("2d").drawImage(video, 0, 0);
  const photo = await new Promise((done) => canvas.toBlob(done, "image/jpeg", 0.95));
  return new File([photo], "webcam.jpg", { type: photo.type });
}
