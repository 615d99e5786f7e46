"""The main thread of a sensor: it publishes events and health, and supervises the other threads.

Four other threads do the blocking work: capture, MQTT delivery, post-processing of an event's
audio, and the site model. They reach this one only through the call queue, so it needs no locks.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from shoutwatch.atomic_io import try_lock_file
from shoutwatch.config import Settings
from shoutwatch.detection.detector import Detector
from shoutwatch.detection.events import Event
from shoutwatch.errors import ShoutwatchError
from shoutwatch.model_store import ModelWatcher
from shoutwatch.reporting.clock import Clock
from shoutwatch.reporting.controls import Controls
from shoutwatch.reporting.outbox import Outbox, get_outbox_path
from shoutwatch.reporting.payloads import Payload, PayloadBuilder
from shoutwatch.reporting.publisher import BrokerPublisher, Publisher
from shoutwatch.sensor.call_queue import CallQueue
from shoutwatch.sensor.event_reporter import EventReporter
from shoutwatch.sensor.feedback import FeedbackWorker
from shoutwatch.sensor.health import HealthReporter
from shoutwatch.sensor.live import (
    LiveDetector,
    create_detector,
    create_room_store,
    describe_missing_labels,
)
from shoutwatch.sensor.postprocessing import PostProcessor
from shoutwatch.sensor.systemd import ServiceNotifier
from shoutwatch.sources.capture import CaptureSupervisor
from shoutwatch.sources.pcm import MIN_LEVEL_DBFS

TICK_S = 1.0
IDLE_TICK_COUNT = 2
FLUSH_INTERVAL_S = 10.0  # between attempts to write to a disk that has failed
PIPE_DRAIN_TIMEOUT_S = 5.0
MIN_TEST_INTERVAL_S = 0.5  # limits the disk writes that a stuck button causes

log = logging.getLogger(__name__)


@contextlib.contextmanager
def open_sensor(settings: Settings, notifier: ServiceNotifier) -> Iterator["Sensor"]:
    """Yield the sensor of `settings`, and lock its id so that it cannot run twice."""
    outbox_path = get_outbox_path(settings)
    with contextlib.ExitStack() as exit_stack:
        if not try_lock_file(outbox_path.with_suffix(".lock"), exit_stack):
            raise ShoutwatchError(
                f"sensor {settings.id} is already running; stop it, or give this one another id"
            )
        outbox = Outbox(outbox_path, settings.mqtt.max_queued)
        publisher = BrokerPublisher(settings, outbox) if settings.mqtt.broker else Publisher()
        model_watcher = ModelWatcher(settings.model, settings.state, settings.runtime)
        exit_stack.callback(model_watcher.close)
        yield Sensor(settings, outbox, publisher, model_watcher, notifier, Clock())


class Sensor:
    def __init__(
        self,
        settings: Settings,
        outbox: Outbox,
        publisher: Publisher,
        model_watcher: ModelWatcher,
        notifier: ServiceNotifier,
        clock: Clock,
    ) -> None:
        self._settings, self._outbox, self._publisher = settings, outbox, publisher
        self._model_watcher = model_watcher
        self._notifier = notifier
        self._call_queue = CallQueue()
        self._controls = Controls(settings, outbox, clock)
        self._payloads = PayloadBuilder(settings, clock, outbox.metadata.get("episode"))
        self._room_store = create_room_store(settings)
        detector = self._create_detector()
        self._postprocessor = PostProcessor(
            settings, self._make_queued_callback(publisher.publish_ended)
        )
        self._feedback = FeedbackWorker(
            settings, detector, self._make_queued_callback(self._report_feedback)
        )
        self._reporter = EventReporter(
            self._payloads, publisher, self._controls, self._postprocessor, self._feedback
        )
        self._live_detector = LiveDetector(
            detector, self._make_queued_callback(self._reporter.report_events)
        )
        self._capture = CaptureSupervisor(
            settings, self._live_detector, self._call_queue.spawn_thread, self._call_queue.notify
        )
        self._health = HealthReporter(
            self._payloads, publisher, notifier, self._capture, self._live_detector
        )
        self._worker_threads: list[threading.Thread] = []
        self._next_test_s = 0.0
        self._next_flush_s = time.monotonic() + FLUSH_INTERVAL_S
        self._stopping = False

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler, and in any thread."""
        self._stopping = True
        self._call_queue.notify()

    def abandon(self) -> None:
        """Like `stop`, and publish `offline` even if the thread in `run` has hung."""
        self.stop()
        self._publisher.finish(timeout_s=0)

    def run(self) -> None:
        """Run until `stop` or the end of input. Re-raises the exception of any other thread."""
        if self.labels_error:
            log.error("%s", self.labels_error)
        self._live_detector.retains_audio = self._postprocessor.requires_audio
        self._capture.supervise_reader()
        # These run in reverse order, each even if an earlier one raises: a crash loses no alert.
        with contextlib.ExitStack() as shutdown_steps:
            shutdown_steps.callback(self._finish_publishing)
            shutdown_steps.callback(self._drain_call_queue)
            shutdown_steps.callback(self._finish_workers)
            shutdown_steps.callback(self._drain_call_queue)
            shutdown_steps.callback(self._capture.stop)
            shutdown_steps.callback(self._notifier.notify_stopping)
            self._notifier.notify_ready()
            self._start_workers()
            while not self._stopping and not self._capture.end_of_input:
                self._run_periodic_tasks()
                self._wait_for_call()
        if end_of_input := self._capture.end_of_input:
            if end_of_input.fault:
                raise end_of_input.fault
            log.info("%s has ended", self._capture.device)

    def join_workers(self) -> None:
        """After `run`, wait until no thread of this sensor can write to the state directory."""
        for thread in self._worker_threads:
            thread.join()
        self._publisher.join()

    def _start_workers(self) -> None:
        self._report_feedback()
        self._publisher.start(self._call_queue.spawn_thread, self._route_command)
        for worker in self._postprocessor, self._feedback:
            self._worker_threads.append(self._call_queue.spawn_thread(worker.run))

    def _finish_workers(self) -> None:
        self._postprocessor.finish()
        self._feedback.finish()
        # A pipe may have delivered its audio faster than the alerts can be published.
        for thread in self._worker_threads:
            thread.join(PIPE_DRAIN_TIMEOUT_S if self._capture.end_of_input else 0.3)

    def _finish_publishing(self) -> None:
        try:
            self._report_health()
        finally:
            self._publisher.finish(PIPE_DRAIN_TIMEOUT_S if self._capture.end_of_input else 0.7)
            self._publisher.flush()

    def _make_queued_callback(self, function: Callable[..., None]) -> Callable[..., None]:
        return lambda *args: self._call_queue.enqueue(function, *args)

    def _drain_call_queue(self) -> None:
        while self._call_queue.run_next_call(0):
            pass

    def _wait_for_call(self) -> None:
        """Run the next queued call, or time out. Idle ticks supervise only the capture thread."""
        watchdog_interval_s = self._notifier.watchdog_interval_s
        is_idle = (
            not self._health.reported_state["queued"]
            and watchdog_interval_s > (IDLE_TICK_COUNT + 1) * TICK_S
        )
        for _ in range(IDLE_TICK_COUNT if is_idle else 0):
            if self._call_queue.run_next_call(TICK_S):
                return
            self._capture.supervise_reader()
            if self._capture.status[0] != self._health.reported_state["microphone"]:
                return
        self._call_queue.run_next_call(min(TICK_S, watchdog_interval_s))

    def _run_periodic_tasks(self) -> None:
        self._live_detector.retains_audio = self._postprocessor.requires_audio
        self._apply_sensitivities(self._live_detector.detector)
        self._reporter.publish_new_bouts()
        self._capture.supervise_reader()
        if self._capture.is_responsive:
            self._notifier.notify_watchdog()
            if not self._reporter.active_alert and self._model_watcher.poll():
                self._replace_detector()
        if room := self._live_detector.detector.room:
            self._room_store.save(room)
        if time.monotonic() >= self._next_flush_s:
            self._next_flush_s = time.monotonic() + FLUSH_INTERVAL_S
            self._publisher.flush()
        self._report_health()

    def _apply_sensitivities(self, detector: Detector) -> None:
        detector.sensitivity = self._controls.sensitivity
        detector.sound_sensitivities = self._controls.sound_sensitivities

    def _create_detector(self) -> Detector:
        bundle = self._model_watcher.bundle
        detector = create_detector(self._settings, bundle, self._controls.sensitivity)
        self._apply_sensitivities(detector)
        if detector.room:
            self._room_store.restore(detector.room)
        # A model that lacks a label must not stop the alerts, so this is only reported.
        self.labels_error = describe_missing_labels(self._settings, bundle)
        log.info("sensor %s, model %s", self._settings.id, bundle.version)
        return detector

    def _replace_detector(self) -> None:
        detector = self._create_detector()
        self._feedback.submit_detector(detector)
        with self._capture.lock:
            self._live_detector.replace_detector(detector)
        if self.labels_error:
            log.error("%s", self.labels_error)

    def _route_command(self, name: str, payload: bytes) -> None:
        """Called in the delivery thread. Feedback bypasses the queue that alerts go through."""
        if name == "feedback":
            self._feedback.submit_message(payload)
        else:
            self._call_queue.enqueue(self._run_command, name, payload)

    def _run_command(self, name: str, payload: bytes) -> None:
        try:
            if name == "test":
                self._send_test_alert()
            else:
                self._controls.apply_command(name, payload)
                log.info("set %s to %s", name, payload.decode().strip())
        except ValueError as error:
            log.warning("ignoring the command %.40a: %s", name, error)

    def _send_test_alert(self) -> None:
        if time.monotonic() < self._next_test_s:
            raise ValueError(f"the last test was under {MIN_TEST_INTERVAL_S} s ago")
        self._next_test_s = time.monotonic() + MIN_TEST_INTERVAL_S
        detector, level_dbfs = self._live_detector.detector, self._capture.level_dbfs
        event = Event(
            "test",
            start_s=detector.time_s,
            alert_s=detector.time_s,
            end_s=detector.time_s,
            score=0,
            peak_score=0,
            level_dbfs=MIN_LEVEL_DBFS if level_dbfs is None else level_dbfs,
        )
        self._reporter.report_test(event, detector.bundle.version)

    def _report_feedback(self) -> None:
        status = self._feedback.status
        state = status.site_model_state
        feedback = {
            "enabled": self._settings.control.feedback,
            "state": {"none": "active", "damaged": "inactive"}.get(state, state),
            "marks": status.marks,
            "rejected": status.rejected,
        }
        self._publisher.publish_feedback(self._payloads.build_header() | feedback)

    def _report_health(self) -> None:
        self._health.report_if_due(self._read_health_state())

    def _read_health_state(self) -> Payload:
        """Return the health fields whose change triggers a report."""
        state, cause = self._capture.status
        detector, active_alert = self._live_detector.detector, self._reporter.active_alert
        disarmed_minutes = self._controls.disarmed_minutes
        loudness_state = detector.loudness.state if detector.loudness else "off"
        return {
            "microphone": state,
            "microphone_error": cause,
            "device": self._capture.device,
            "overruns": self._capture.overrun_count,
            "active": active_alert and active_alert["event_type"],
            "labels": [label for label in detector.labels if label in detector.bundle.sounds],
            "labels_error": self.labels_error,
            "active_sounds": self._reporter.active_sounds,
            "armed": not disarmed_minutes,
            "disarmed_minutes": disarmed_minutes,
            "sensitivity": self._controls.sensitivity,
            "queued": self._outbox.queued_count,
            "dropped": self._outbox.metadata.get("dropped", 0),
            "refused": self._publisher.get_refusal_summary(),
            "storage_error": self._outbox.error or self._postprocessor.errors["clips"],
            "speakers_error": self._postprocessor.errors["speakers"],
            "model": detector.bundle.version,
            "site_model": self._feedback.status.site_model_state,
            "loudness": detector.room is not None,
            "agc": loudness_state == "no_headroom",
            "loudness_state": loudness_state,
        }
