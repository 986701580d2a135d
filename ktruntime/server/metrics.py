"""What /metrics and the periodic log line report."""

import logging
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ktruntime.server.wire import Report

log = logging.getLogger(__name__)
LOG_SECONDS = 10
SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
SPEEDS = (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "ktruntime", registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, (), "ktruntime", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, text, (), "ktruntime", registry=registry, buckets=buckets)

        self.requests = counter("requests", "Generation requests, by how they ended", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens of answered requests")
        self.cached_tokens = counter("cached_tokens", "Those that came from the prefix cache")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival", SECONDS)
        self.speed = histogram("decode_tokens_per_second", "Of each answer", SPEEDS)
        self.pages = gauge("kv_pages", "Size of the KV cache")
        self._prefilled = counter("prefilled_tokens", "Prompt tokens computed")
        self._generated = counter("generated_tokens", "Tokens generated")
        self._preemptions = counter("preemptions", "Sequences sent back to wait for KV pages")
        self._drafted = counter("draft_tokens", "Tokens drafted")
        self._accepted = counter("accepted_draft_tokens", "Those that the model confirmed")
        self.last = self._logged = Report([])
        gauge("running_requests", "In the batch").set_function(lambda: self.last.running)
        gauge("waiting_requests", "In the queue").set_function(lambda: self.last.waiting)
        gauge("kv_pages_used", "Held by sequences").set_function(lambda: self.last.used_pages)
        self._since = time.monotonic()
        self._recent_prefilled = self._recent_generated = 0

    def record(self, report: Report) -> None:
        now = time.monotonic()
        if not (self.last.running or self.last.waiting):  # idle time is not part of a rate
            self._since, self._recent_prefilled, self._recent_generated = now, 0, 0
        generated = sum(update.token is not None for update in report.updates)
        self._generated.inc(generated)
        self._prefilled.inc(report.prefilled)
        self._preemptions.inc(report.preemptions - self.last.preemptions)
        self._drafted.inc(report.drafted - self.last.drafted)
        self._accepted.inc(report.accepted - self.last.accepted)
        self._recent_generated += generated
        self._recent_prefilled += report.prefilled
        self.last = report
        if (seconds := now - self._since) >= LOG_SECONDS:
            drafted = report.drafted - self._logged.drafted
            accepted, self._logged = report.accepted - self._logged.accepted, report
            log.info(
                "Prefill %.1f tok/s, decode %.1f tok/s; %d running, %d waiting, %d KV pages in use"
                "%s",
                self._recent_prefilled / seconds,
                self._recent_generated / seconds,
                report.running,
                report.waiting,
                report.used_pages,
                f"; {accepted / drafted:.0%} of {drafted} drafts accepted" if drafted else "",
            )
            self._since, self._recent_prefilled, self._recent_generated = now, 0, 0
