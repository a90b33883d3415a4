// A live session's microphone.

import { openDevice } from "./capture.js";

// Calls `onPiece` with 16-bit samples at `rate`, until the function that is returned is called.
export async function openMicrophone(rate, onPiece) {
  const stream = await openDevice("microphone");
  const context = new AudioContext(); // at the device's own rate: Firefox connects a microphone to no other
  const close = () => {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("microphone_worklet.js", import.meta.url));
    const mono = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    const node = new AudioWorkletNode(context, "pcm", { ...mono, processorOptions: { rate } });
    node.port.onmessage = ({ data }) => onPiece(data);
    context.createMediaStreamSource(stream).connect(node);
  } catch (error) {
    close();
    throw new Error(`The microphone cannot be opened: ${error.message}`);
  }
  return close;
}
