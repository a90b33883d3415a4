"""The processes that do a job's heavy work, on this machine or on a Ray cluster.

messages                   all that passes between the queue and a worker
local                      a worker process seen from the server, with its watchdog
process                    the same process from inside
render, session, warmup    what it does there: the only part of the server that imports torch
model                      what identifies the model that makes a job's frames
tts_process                the processes that speak a job's text, and a live session's
cluster/                   many workers, as Ray Serve replicas
"""
