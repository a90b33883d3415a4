"""The Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from app.server.workers.messages import MemoryReport

_STAGE_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4, 6, 8, 12, 20, 60, 300)
_JOB_BUCKETS = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("warmtalk_ready", "1 while a warm worker takes jobs.", registry=registry)
        self.workers = Gauge("warmtalk_workers", "Warm workers, busy or not.", registry=registry)
        self.queued = Gauge("warmtalk_jobs_queued", "Jobs that are waiting.", registry=registry)
        self.running = Gauge("warmtalk_jobs_in_progress", "Jobs that are running.", registry=registry)
        self.restarts = Counter("warmtalk_worker_restarts", "Warm workers that were lost.", registry=registry)
        self.finished = Counter("warmtalk_jobs", "Jobs that have ended.", ["status"], registry=registry)
        self.video_seconds = Counter("warmtalk_video_seconds", "Length of the completed videos.", registry=registry)
        self.wait_seconds = Histogram(
            "warmtalk_wait_seconds", "From submission to start.", buckets=_JOB_BUCKETS, registry=registry
        )
        self.run_seconds = Histogram(
            "warmtalk_run_seconds", "A completed job's time on a worker.", buckets=_JOB_BUCKETS, registry=registry
        )
        self._memory = Gauge("warmtalk_gpu_memory_bytes", "As of the last window.", ["kind"], registry=registry)
        self._stages = Histogram(
            "warmtalk_stage_seconds", "Each stage of a window.", ["stage"], buckets=_STAGE_BUCKETS, registry=registry
        )
        for status in ("completed", "failed", "cancelled"):
            self.finished.labels(status)

    def record_window(self, seconds: dict[str, float]) -> None:
        for stage, duration in seconds.items():
            self._stages.labels(stage).observe(duration)

    def record_memory(self, memory: MemoryReport) -> None:
        for kind, amount in vars(memory).items():
            self._memory.labels(kind).set(amount)
