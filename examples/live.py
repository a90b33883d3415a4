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

from websockets.asyncio.client import ClientConnection, connect

PIECE_SECONDS = 0.04


async def talk(session: ClientConnection, speech: wave.Wave_read, text: str | None) -> None:
    while piece := speech.readframes(round(PIECE_SECONDS * speech.getframerate())):
        await session.send(piece)
        await asyncio.sleep(PIECE_SECONDS)
    if text:
        await session.send(json.dumps({"type": "text", "text": text}))
    await session.send(json.dumps({"type": "end"}))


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
    parser.add_argument("speech", type=wave.open, help="a 16-bit mono WAV file")
    parser.add_argument("output", type=Path)
    parser.add_argument("--say", help="a text for the server's voice, after the recording")
    parser.add_argument("--url", default="http://localhost:7860")
    arguments = parser.parse_args()
    if (arguments.speech.getnchannels(), arguments.speech.getsampwidth()) != (1, 2):
        parser.error("the speech must be 16-bit mono")
    asyncio.run(run(arguments.url, arguments.picture, arguments.speech, arguments.output, arguments.say))
