"""One clip across a node's GPUs. Every rank runs the whole pipeline, with a DiT and a decoder that do only its share.

split, group     the sharing: which rank computes what, and the two collectives that it takes
rank             a rank's process
pipeline, crew   the caller's side, which is no rank: so it outlives a dead one, and can end the others
messages         what passes between the two
"""
