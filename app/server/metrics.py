"""The Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from app.server.workers.messages import MemoryReport

_STAGE_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4, 6, 8, 12, 20, 60, 300)
_DELAY_BUCKETS = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 2, 3, 5)
_JOB_BUCKETS = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        gauge, counter = partial(Gauge, registry=registry), partial(Counter, registry=registry)
        histogram = partial(Histogram, buckets=_JOB_BUCKETS, registry=registry)
        self.ready = gauge("warmtalk_ready", "1 while a warm worker takes jobs.")
        self.workers = gauge("warmtalk_workers", "Warm workers, busy or not.")
        self.queued = gauge("warmtalk_jobs_queued", "Jobs that are waiting.")
        self.running = gauge("warmtalk_jobs_in_progress", "Jobs that are running.")
        self.restarts = counter("warmtalk_worker_restarts", "Warm workers that were lost.")
        self.finished = counter("warmtalk_jobs", "Jobs that have ended.", ["status"])
        self.video_seconds = counter("warmtalk_video_seconds", "Length of the completed videos.")
        self.wait_seconds = histogram("warmtalk_wait_seconds", "From submission to start.")
        self.run_seconds = histogram("warmtalk_run_seconds", "A completed job's time on a worker.")
        self.live_slots = gauge("warmtalk_live_slots_free", "Live sessions that could start now.")
        self.running_sessions = gauge("warmtalk_live_sessions_in_progress", "Live sessions that are running.")
        self.sessions = counter("warmtalk_live_sessions", "Live sessions that have ended.", ["outcome"])
        self.refusals = counter("warmtalk_live_refusals", "Live sessions that were not started.", ["code"])
        self.late_frames = counter("warmtalk_live_late_frames", "Frames that were over 80 ms late: each is a stall.")
        self.speech_delay = histogram(
            "warmtalk_live_delay_seconds", "From an utterance's arrival to its first frame.", buckets=_DELAY_BUCKETS
        )
        self._memory = gauge("warmtalk_gpu_memory_bytes", "As of the last window.", ["kind"])
        self._stages = histogram("warmtalk_stage_seconds", "Each stage of a window.", ["stage"], buckets=_STAGE_BUCKETS)
        for status in ("completed", "failed", "cancelled"):
            self.finished.labels(status)
        self.sessions.labels("ended")
        self.refusals.labels("no_worker")

    def record_window(self, seconds: dict[str, float]) -> None:
        for stage, duration in seconds.items():
            self._stages.labels(stage).observe(duration)

    def record_memory(self, memory: MemoryReport) -> None:
        for kind, amount in vars(memory).items():
            self._memory.labels(kind).set(amount)
