# Live sessions in real time on one H100 with 80 GB. docs/guides/live.md shows how to use them.

model: flashtalk
backend: auto # int8, or else the next that passed the restore's checks
attention: auto
gpu_memory_gb: 78

# Each is warmed up, and timed against the clock, at start-up. A picture gets the first with the same orientation.
sizes: [720x416, 416x720, 544x544]

server:
  live_preset: fast # two steps
