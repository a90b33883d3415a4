"""A Pipecat voice agent with the face of ./face.png. Its models are OpenAI's.

Install pipecat-ai[runner,webrtc], set OPENAI_API_KEY, and run: python pipecat_bot.py -t webrtc --port 7861
"""

from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import TTSSpeakFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair, LLMUserAggregatorParams
from pipecat.runner.run import main
from pipecat.runner.types import SmallWebRTCRunnerArguments
from pipecat.services.openai import llm, stt, tts
from pipecat.transports.base_transport import TransportParams
from pipecat.transports.smallwebrtc.transport import SmallWebRTCTransport
from pipecat.workers.runner import WorkerRunner

from warmtalk_agents.pipecat import WarmtalkVideoService


async def bot(call: SmallWebRTCRunnerArguments) -> None:
    video = {"video_out_enabled": True, "video_out_width": 720, "video_out_height": 416, "video_out_framerate": 25}
    params = TransportParams(audio_in_enabled=True, audio_out_enabled=True, **video)
    transport = SmallWebRTCTransport(call.webrtc_connection, params)
    listening = LLMUserAggregatorParams(vad_analyzer=SileroVADAnalyzer())
    user, assistant = LLMContextAggregatorPair(LLMContext(), user_params=listening)
    agent = [stt.OpenAISTTService(), user, llm.OpenAILLMService(), tts.OpenAITTSService()]
    face = WarmtalkVideoService("face.png")
    worker = PipelineWorker(Pipeline([transport.input(), *agent, face, transport.output(), assistant]))

    @transport.event_handler("on_client_connected")
    async def greet(*_: object) -> None:
        await worker.queue_frame(TTSSpeakFrame("Hello! What shall we talk about?"))

    @transport.event_handler("on_client_disconnected")
    async def hang_up(*_: object) -> None:
        await worker.cancel()

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await runner.run()


if __name__ == "__main__":
    main()
