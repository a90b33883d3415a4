// A drawn face and a text, for a first try.

export const SAMPLE_TEXT = "Hello! I am only a drawing, but I can say whatever you type.";

export async function samplePicture() {
  const image = Object.assign(new Image(), { src: new URL("sample.svg", import.meta.url) });
  await image.decode().catch(() => Promise.reject(new Error("The sample did not load: try again.")));
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d").drawImage(image, 0, 0);
  return new File([await canvas.convertToBlob()], "sample.png", { type: "image/png" });
}
