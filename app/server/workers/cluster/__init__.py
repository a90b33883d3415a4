"""Many workers, as the replicas of a Ray Serve application. Nothing here is imported without `--ray`.

connection     joins the cluster
placement      what a replica reserves, and how many there are
fleet          the application, seen from the queue's side
replica        one replica, seen from inside: a `LocalWorker` on its node
parcel         an order with its files, for a machine that has none of our disk
dispatch       offers each job to the fleet, and says how the fleet stands
"""
