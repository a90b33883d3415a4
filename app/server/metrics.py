"""What Prometheus scrapes."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from app.server.jobs.store import JobRecord
from app.server.workers.messages import Memory
from warmtalk.config.settings import FPS

_STAGE_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 2, 4, 6, 8, 12, 20, 60, 300)
_JOB_BUCKETS = (1, 3, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("warmtalk_ready", "1 while a warm worker takes jobs.", registry=registry)
        self.workers = Gauge("warmtalk_workers", "Warm workers, busy or not.", registry=registry)
        self.queued = Gauge("warmtalk_jobs_queued", "Jobs that wait.", registry=registry)
        self.running = Gauge("warmtalk_jobs_in_progress", "Jobs being made.", registry=registry)
        self.restarts = Counter("warmtalk_worker_restarts", "Warm workers that were lost.", registry=registry)
        self._finished = Counter("warmtalk_jobs", "Jobs that have ended.", ["status"], registry=registry)
        self._video = Counter("warmtalk_video_seconds", "Length of the completed videos.", registry=registry)
        self._memory = Gauge("warmtalk_gpu_memory_bytes", "As of the last window.", ["kind"], registry=registry)
        self._stages = Histogram(
            "warmtalk_stage_seconds", "Each stage of a window.", ["stage"], buckets=_STAGE_BUCKETS, registry=registry
        )
        self._waits = Histogram(
            "warmtalk_wait_seconds", "Submission to start.", buckets=_JOB_BUCKETS, registry=registry
        )
        self._runs = Histogram("warmtalk_run_seconds", "Start to completion.", buckets=_JOB_BUCKETS, registry=registry)
        for status in ("completed", "failed", "cancelled"):
            self._finished.labels(status)

    def window(self, seconds: dict[str, float]) -> None:
        for stage, took in seconds.items():
            self._stages.labels(stage).observe(took)

    def memory(self, memory: Memory) -> None:
        for kind, amount in vars(memory).items():
            self._memory.labels(kind).set(amount)

    def finished(self, job: JobRecord) -> None:
        self._finished.labels(job.status).inc()
        if job.status == "completed" and job.started_at and job.finished_at:
            self._video.inc(job.frames / FPS)
            self._waits.observe(job.started_at - job.created_at)
            self._runs.observe(job.finished_at - job.started_at)
