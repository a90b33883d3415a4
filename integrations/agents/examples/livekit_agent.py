"""A LiveKit voice agent with the face of ./face.png. Its models run on LiveKit Inference.

Set LIVEKIT_URL, LIVEKIT_API_KEY and LIVEKIT_API_SECRET, and run: python livekit_agent.py dev
"""

from livekit.agents import Agent, AgentServer, AgentSession, JobContext, cli

from warmtalk_agents.livekit import WarmtalkAvatar

server = AgentServer()


@server.rtc_session()
async def call(job: JobContext) -> None:
    session: AgentSession = AgentSession(stt="deepgram/nova-3", llm="openai/gpt-4.1-mini", tts="cartesia/sonic-3")

    await WarmtalkAvatar("face.png").start(session, job.room)

    await session.start(Agent(instructions="You are on a video call. Answer in a sentence or two."), room=job.room)
    await session.say("Hello! What shall we talk about?")


if __name__ == "__main__":
    cli.run_app(server)
