"""Many workers, as the replicas of a Ray Serve application. Nothing here is imported without `--ray`.

connection        joins the cluster
placement         what a replica reserves, and how many there are
fleet             the application, seen from the queue
replica           one replica from inside: a `LocalWorker` on its node
remote            a job's files and a live session's commands, on their way to a replica
"""
