// The server's messages are written for whoever runs it. These are the phrases that a page's user would not know.

export const NOT_READY = "The server is not ready yet. Try again when it says “Ready”.";

const PHRASES = [
  [/^Warming \d+x\d+.*/, "Warming up"],
  [/\b([Tt]he) worker died\b/g, "$1 model stopped running"],
  [/\b([Tt]he) worker\b/g, "$1 model"],
  [/^Restoring: /, "Setting up: "],
  [/^The speech server at \S+/, "The speech server"],
  [/( answered \d+): <(!doctype|html).*/is, "$1."],
  [/(cropped to fit \S+ \d+% of its \w+), [^.]*\./, "$1 is cut off."],
  [/^The detector did not find two faces/, "Two faces were not found"],
  [/^prompt_at (?=\d)/, "The later prompt at "],
  [/^The profile's /, "This server's "],
  [/: list one as speech\.voices in the profile\.$/, ", and this server has only one."],
  [/, or name another as speech\.voice in a profile\.$/, "."],
  [/^There is no face detector here: .*/, "This server cannot find faces by itself: drag a box around the face."],
  [/^No worker is ready: .*/, NOT_READY],
  [/^Every worker has a live session.*/, "The server is busy with another live session. Try again when that has ended."],
  [/^No worker became free/, "The server did not become free"],
  [/^The server is stopping: use another.*/, "The server is stopping. Try again when it is back."],
  [/^A newer session with the same key.*/, "A copy of this tab has started a session, which ended this one."],
  [/Its job was cancelled\.$/, "Someone cancelled it in History."],
  [/The client reads more slowly than the video is made/, "The connection is too slow for live video"],
  [/^The session ended early.*(The client went away|A newer session).*/, "The session ended when its page was closed or lost its connection."],
  [/because no new window starts in time/, "because it is too near the end, or the next prompt"],
  [/^.* was not warmed at start-up, .*/, "The first video of this kind may take longer."],
  [/Choose a wider size, or give boxes around the speakers\./, "Choose Landscape, or drag the boxes onto the speakers."],
  [/^boxes must have one box for each of the two speakers\./, "Two speakers need a box each: press Reset."],
  [/^The second of the boxes has no effect.*/, "There are two boxes and only one speaker: press Reset."],
  [/(from left to right): [\d,;]+/, "$1"],
  [/^(Speaker \d's box) \([\d,]+\)/, "$1"],
  [/choosing each with focus\.$/, "clicking each in turn."],
  [/^The focus is on (.*), at [\d.,]+$/, "The crop is centred on $1."],
  [/^(Of several faces, .* is dubbed): that at .*/, "$1."],
  [/the one nearest the focus/, "the one that was chosen"],
  [/^Resumed at window \d+, after/, "Resumed after"],
  [/^Started again from window \d+,/, "Part of it was made again,"],
  [/starts again from window 1\./, "starts again."],
  [/\bregion face\b/g, "“Only the face”"],
];

export const plainWords = (message) => PHRASES.reduce((text, [theirs, ours]) => text.replace(theirs, ours), message);
