"""Drive a live session: python examples/live.py PICTURE SPEECH.wav OUTPUT.mp4 [--say TEXT] [--url http://HOST:PORT]

It sends the recording as a microphone would, then the text, and writes the video while it is being made.
"""

import argparse
import asyncio
import base64
import json
import os
import re
import sys
import wave
from pathlib import Path

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

PIECE_SECONDS = 0.04


async def talk(session: ClientConnection, speech: wave.Wave_read, text: str | None) -> None:
    frame = np.dtype(("<i2", (speech.getnchannels(),)))
    while piece := speech.readframes(round(PIECE_SECONDS * speech.getframerate())):
        samples = np.frombuffer(piece, frame, len(piece) // frame.itemsize)
        await session.send(samples.mean(axis=1).astype("<i2").tobytes())  # a session takes mono
        await asyncio.sleep(PIECE_SECONDS)
    if text:
        await session.send(json.dumps({"type": "text", "text": text}))
    await session.send(json.dumps({"type": "end"}))


def is_replaceable(output: Path) -> bool:
    """True unless the file has content other than a stream that warmtalk sent."""
    if not output.is_file():
        return True
    with output.open("rb") as file:
        header = file.read(4096)
    return not header or (b"mvex" in header and b"made with warmtalk" in header)


async def run(url: str, picture: Path, speech: wave.Wave_read, output: Path, text: str | None) -> None:
    headers = {"Authorization": f"Bearer {os.environ.get('WARMTALK_TOKEN', '')}".strip()}
    async with connect(f"{re.sub('^http', 'ws', url)}/v1/live", additional_headers=headers, max_size=None) as session:
        image = base64.b64encode(picture.read_bytes()).decode()
        start = {"type": "start", "image": image, "sample_rate": speech.getframerate(), "idle": False}
        await session.send(json.dumps(start))
        with output.open("wb") as video:
            async for frame in session:
                if isinstance(frame, bytes):
                    video.write(frame)
                    continue
                match message := json.loads(frame):
                    case {"type": "ready"}:
                        talking = asyncio.create_task(talk(session, speech, text))
                    case {"type": "error", "code": code} if code != "text_failed":
                        sys.exit(message["message"])
                print(message)
        await talking


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Drive a live session.")
    parser.add_argument("picture", type=Path)
    parser.add_argument("speech", help="a 16-bit WAV file")
    parser.add_argument("output", type=Path)
    parser.add_argument("--say", help="a text for the server's voice, after the recording")
    parser.add_argument("--url", default="http://localhost:7860")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not an earlier session's")
    arguments = parser.parse_args()
    try:
        if not (arguments.overwrite or is_replaceable(arguments.output)):
            sys.exit(f"{arguments.output} exists: choose another name, or replace it with --overwrite.")
        with wave.open(arguments.speech) as speech:
            if speech.getsampwidth() != 2:
                raise wave.Error
            asyncio.run(run(arguments.url, arguments.picture, speech, arguments.output, arguments.say))
    except (wave.Error, EOFError):
        sys.exit(f"{arguments.speech} is not a plain 16-bit WAV file.")
    except (OSError, WebSocketException) as error:  # a missing file, no server, or a wrong token
        sys.exit(str(error))
