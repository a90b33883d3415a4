# One H100 with 80 GB, or any smaller card. ./start_server.sh uses this file; docs/reference/server.md describes each key.

backend: auto # int8, or else the next that passed the restore's checks
attention: auto
compile: true
cuda_graphs: false
gpu_memory_gb: 78

# Warmed up at start-up. A picture gets the first size with the same orientation.
sizes: [832x448, 448x832, 640x640]
# window: 81
# motion_frames: 9
# first_window: 33 # the first frames arrive sooner

limits:
  audio_minutes: 60
  megapixels: 100
  upload_gb: 2

server:
  queue: 64
  # keep_days: 30 # by default a result is kept until it is deleted
  # ray: auto # one worker on each GPU of the Ray cluster that this machine is part of
