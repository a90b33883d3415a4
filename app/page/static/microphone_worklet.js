// Runs on the audio thread: posts the microphone's sound as 16-bit pieces of 40 ms.

registerProcessor(
  "pcm",
  class extends AudioWorkletProcessor {
    #piece = new Int16Array(sampleRate / 25);
    #length = 0;

    process([[samples = []]]) {
      for (const sample of samples) {
        this.#piece[this.#length++] = 32767 * Math.max(-1, Math.min(1, sample));
        if (this.#length < this.#piece.length) continue;
        this.port.postMessage(this.#piece.buffer);
        this.#length = 0;
      }
      return true;
    }
  },
);
