import signal

# Python ignores the first two itself, and `subprocess` restores them. A handler would make the others repeat forever.
_LEFT_ALONE = {signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTTIN, signal.SIGTTOU}


def give_children_default_signals():
    """`nohup` and a shell's `&` ignore some signals, which every descendant would then ignore too.

    A handler is not inherited. With one that does nothing, this process alone goes on ignoring them.
    """
    for number in signal.valid_signals() - _LEFT_ALONE:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
