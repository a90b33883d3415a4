"""The durable job queue, and the threads that work through it.

record, store               a job, and its row in SQLite
folder                      its files, and how they are added and removed
recovery                    at start-up: migrates an older folder, and recovers from a crash or a damaged database
replan                      after a restart: fits the waiting jobs to this server's model and profile
submit, new_job, remix      a request is queued once; its job's record; an earlier job's request, with changes
tts_threads                 speak the texts of queued jobs
queue                       a job's state transitions
runner                      one attempt at a job on one worker
commands                    what a live session's client has sent
session_video               from a session's stream to its video
dispatch, fleet_dispatch    keep the local worker, or the Ray replicas, busy
estimates, disk             how long jobs will take; checksums and disk errors
"""
