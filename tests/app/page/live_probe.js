// Runs before the page. It watches what the Live tab hands to the speakers and the canvas, and can upset its socket.

// played: [seconds in the buffer, seconds by which the picture lagged]
window.probe = { played: [], mostBuffered: 0, piecesSent: 0 };
{
  const sounds = new Map(); // by frame
  let socket, arriving, held, afterFrame;
  const click = (id) => document.getElementById(id).click();
  const frames = (count) => new Promise((done) => (afterFrame = () => --count || done()));

  window.WebSocket = class extends WebSocket {
    constructor(...options) {
      super(...options);
      socket = this;
      this.addEventListener("message", (event) => {
        const isFrame = event.data instanceof ArrayBuffer;
        if (held) held.push(event.data), event.stopImmediatePropagation();
        if (isFrame) (arriving = new DataView(event.data).getUint32(0, true)), afterFrame?.();
      });
    }

    send(data) {
      if (data.includes?.('"type":"start"')) probe.start = JSON.parse(data);
      if (data instanceof Int16Array) probe.piecesSent++;
      super.send(data);
    }
  };

  const { start, stop } = AudioBufferSourceNode.prototype;
  AudioBufferSourceNode.prototype.start = function (at) {
    const buffered = at - this.context.currentTime;
    sounds.set(arriving, Object.assign(this, { at, buffered, isSpeech: this.buffer.getChannelData(0).some(Boolean) }));
    probe.mostBuffered = Math.max(probe.mostBuffered, buffered);
    start.call(this, at);
  };
  AudioBufferSourceNode.prototype.stop = function () {
    this.isStopped = true;
    stop.call(this);
  };

  const { drawImage } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.drawImage = function (picture, ...place) {
    const sound = sounds.get(picture.timestamp / 40_000);
    if (sound) probe.played.push([sound.buffered, sound.context.currentTime - sound.context.outputLatency - sound.at]);
    drawImage.call(this, picture, ...place);
  };

  const release = () => {
    const messages = held;
    held = null;
    for (const data of messages) socket.dispatchEvent(new MessageEvent("message", { data }));
  };

  // In frames.
  probe.speechToCome = () =>
    [...sounds.values()].filter((each) => each.isSpeech && !each.isStopped && each.at > each.context.currentTime).length;

  // The network holds that many frames back, and then delivers them at once.
  probe.stall = async (count) => {
    held = [];
    await frames(count);
    release();
  };

  // The speech to come: before the click, after it, and once the frames that were on their way have arrived.
  probe.interruptInMidSpeech = async () => {
    held = [];
    await frames(12);
    const onItsWay = held.splice(6);
    release();
    const before = probe.speechToCome();
    click("live-interrupt");
    const after = probe.speechToCome();
    held = onItsWay;
    release();
    return [before, after, probe.speechToCome()];
  };

  // From now on a microphone is silent, but for `probe.hum`, which takes [start, end] pairs in seconds.
  probe.replaceMicrophone = () => {
    AudioContext.prototype.createMediaStreamSource = function () {
      const [tone, volume] = [new OscillatorNode(this), new GainNode(this, { gain: 0 })];
      probe.hum = (spans) => {
        const now = this.currentTime + 0.1;
        for (const [start, end] of spans) volume.gain.setValueAtTime(0.5, now + start).setValueAtTime(0, now + end);
        return new Promise((done) => {
          const timer = new ConstantSourceNode(this, { offset: 0 });
          timer.connect(volume);
          timer.onended = () => done();
          timer.start();
          timer.stop(now + spans.at(-1)[1] + 0.1);
        });
      };
      tone.start();
      return tone.connect(volume);
    };
  };

  // The page loses its connection, and the server does not notice.
  probe.drop = () => {
    socket.close = () => {};
    socket.dispatchEvent(new CloseEvent("close", { code: 1006 }));
  };
}
