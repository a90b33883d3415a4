// Runs on the audio thread: posts the microphone's sound as 16-bit pieces of 40 ms, interpolated to the session's rate.

registerProcessor(
  "pcm",
  class extends AudioWorkletProcessor {
    #length = 0;
    #previous = 0;
    #position = 0; // of the next sample to make, between the previous one heard (0) and the current (1)

    constructor({ processorOptions: { rate } }) {
      super();
      [this.piece, this.step] = [new Int16Array(rate / 25), sampleRate / rate];
    }

    process([[samples = []]]) {
      for (const sample of samples) {
        for (; this.#position < 1; this.#position += this.step) {
          this.#add(this.#previous + this.#position * (sample - this.#previous));
        }
        this.#position -= 1;
        this.#previous = sample;
      }
      return true;
    }

    #add(sample) {
      this.piece[this.#length++] = 32767 * Math.max(-1, Math.min(1, sample));
      if (this.#length < this.piece.length) return;
      this.port.postMessage(this.piece);
      this.#length = 0;
    }
  },
);
