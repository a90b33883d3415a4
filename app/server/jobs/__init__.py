"""The durable job queue, and the threads that work through it.

record, store               a job, and its row in SQLite
folder, folders             its files, and how they are added and removed
recovery                    at start-up: migrates an older folder, and recovers from a crash or a damaged database
submission, admission       a request, and whether this server takes it
intake, speech              from a request's files to a job's record, and from its text to its audio
queue                       a job's state transitions
runner                      one attempt at a job on one worker
session, commands           a live session on one worker, and what its client has sent
session_video               from a session's stream to its video
dispatch, fleet_dispatch    keep the local worker, or the Ray replicas, busy
estimates, disk             how long jobs will take; checksums and disk errors
"""
