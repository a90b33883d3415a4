"""One clip across a node's GPUs. Every rank runs the whole pipeline, with a DiT and a decoder that do only its shard.

split, group          which rank computes what, and the collectives that this takes
rank                  a rank's process
pipeline, processes   the caller's side. It is not a rank, so it outlives a dead one, and can end the others
messages              what passes between the two
"""
