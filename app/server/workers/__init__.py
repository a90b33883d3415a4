"""The processes that do a job's heavy work, on this machine or on a Ray cluster.

messages                   all that passes between the queue and a worker
local                      a worker process seen from the server, with its watchdog
process                    the same process from inside
render, warmup, model      what it does there: the only part of the server that imports torch
speech                     the process that speaks a job's text
cluster/                   many workers, as Ray Serve replicas
"""
