// How loud a live session's sound is. It comes in pieces of 16-bit samples, each as long as a frame.

import { FPS } from "./dom.js";

const peakDecibels = (samples) =>
  20 * Math.log10(samples.reduce((most, sample) => Math.max(most, Math.abs(sample)), 1) / 32768);

// From 0, at 60 dB below full scale, to 1.
export const levelOf = (samples) => Math.max(0, 1 + peakDecibels(samples) / 60);

export class PauseMeter {
  #recentPeak = -Infinity; // in dBFS, falling by 3 dB a second
  #quietPieces = 0;

  // Takes each piece in turn, and returns how many seconds the pause has lasted, or 0 for speech.
  // A pause is under -45 dBFS, or 20 dB under the recent sound: a noisy microphone is never silent.
  measure(samples) {
    const decibels = peakDecibels(samples);
    this.#recentPeak = Math.max(decibels, this.#recentPeak - 3 / FPS);
    this.#quietPieces = decibels < Math.max(-45, this.#recentPeak - 20) ? this.#quietPieces + 1 : 0;
    return this.#quietPieces / FPS;
  }
}
