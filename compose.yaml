# `docker compose up --build` builds the image, restores into the volume, and serves on http://localhost:7860.
services:
  warmtalk:
    build:
      context: .
      args:
        ACCELERATORS: ${ACCELERATORS:-1}
    image: warmtalk
    ports:
      - "${BIND:-127.0.0.1}:${PORT:-7860}:7860"
    volumes:
      - ${WORKSPACE:-workspace}:/workspace
    environment: # passed on if set
      - HF_ENDPOINT
      - HF_TOKEN
      - WARMTALK_BACKEND
      - WARMTALK_STAND_IN
      - WARMTALK_TOKEN
    stop_grace_period: 150s # server.live_drain_seconds, and time to store a recording
    restart: on-failure:3
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  workspace:
