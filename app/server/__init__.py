"""The server. Each part imports only those listed after it.

http/              routes, access control and connection limits
session            a live session, as a job on one worker
service            wires up the rest; all that HTTP and the page talk to
webhook            tells the operator's address of each job that ends
jobs/              the durable queue, and the threads that feed its jobs to workers
status, metrics    what the server reports about itself
workers/           the processes that hold the models: one on this machine, or many on a Ray cluster
config             the `server:` section of the profile
"""
