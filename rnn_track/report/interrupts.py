"""Handle SIGTERM like Ctrl-C, and defer both to a point at which a run can be checkpointed."""

import _thread
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_TIMEOUT_SECONDS = 2.0

type SignalHandler = Callable[[int, FrameType | None], object]


class TerminationInterrupt(KeyboardInterrupt):
    """SIGTERM was received. As a `KeyboardInterrupt`, it saves the output that Ctrl-C saves."""


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Make SIGTERM raise `TerminationInterrupt`. A custom signal handler is not replaced."""
    with _replace_handler(signal.SIGTERM, signal.SIG_DFL, _raise_termination):
        yield


@contextmanager
def defer_interrupt() -> Iterator[Callable[[], None]]:
    """Defer the exception of SIGINT or SIGTERM, and yield a function that raises a pending one.

    It is otherwise raised at the end of the block, after `_TIMEOUT_SECONDS`, or at a second
    SIGINT, whichever is first. A custom signal handler is not replaced.
    """
    handlers: dict[int, SignalHandler] = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: _raise_termination,
    }
    received_signals: list[int] = []
    has_timed_out = threading.Event()

    def raise_pending_interrupt() -> None:
        if received_signals:
            handlers[received_signals[0]](received_signals[0], None)

    def handle_timeout() -> None:
        has_timed_out.set()
        _thread.interrupt_main(signal.Signals(received_signals[0]))

    def handle_signal(signal_number: int, _frame: FrameType | None) -> None:
        if not received_signals:
            received_signals.append(signal_number)
            timer.start()
        elif signal_number == signal.SIGINT or has_timed_out.is_set():
            raise_pending_interrupt()

    timer = threading.Timer(_TIMEOUT_SECONDS, handle_timeout)
    with ExitStack() as stack:
        for signal_number, handler in handlers.items():
            stack.enter_context(_replace_handler(signal_number, handler, handle_signal))
        stack.callback(timer.cancel)
        yield raise_pending_interrupt
    raise_pending_interrupt()


def _raise_termination(_signal_number: int, _frame: FrameType | None) -> None:
    # A job receives SIGTERM from its scheduler and its sweep: the second must not abort saving.
    if not isinstance(sys.exception(), KeyboardInterrupt):
        raise TerminationInterrupt("SIGTERM")


@contextmanager
def _replace_handler(
    signal_number: int, expected_handler: object, handler: SignalHandler
) -> Iterator[None]:
    """Install `handler` in the block, if this is the main thread and `expected_handler` is set."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal_number) is not expected_handler:
        yield
        return
    previous_handler = signal.signal(signal_number, handler)
    try:
        yield
    finally:
        signal.signal(signal_number, previous_handler)
