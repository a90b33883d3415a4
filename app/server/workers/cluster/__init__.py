"""Many workers, as the replicas of a Ray Serve application. Nothing here is imported without `--ray`.

connection        joins the cluster
placement         what a replica reserves, and how many there are
fleet             the application, seen from the queue
replica           one replica from inside: a `LocalWorker` on its node
remote_session    a live session's commands, on their way to its replica
remote_request    a request with its files, for a machine that shares no disk with the queue
"""
