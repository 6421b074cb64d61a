"""The command line. It alone imports typer and rich.

This module imports nothing when it loads, so that `main` handles Ctrl-C from the first moment.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["main"]


def main(argv: "Sequence[str] | None" = None) -> int:
    """Run one command line and return its exit status.

    Without `argv`, the command line is the process's own, and `main` takes over its Ctrl-C.
    """
    if argv is not None:
        from tflrun.cli.dispatch import dispatch

        return dispatch(argv)
    try:
        from tflrun.cli.interrupts import quiet_interrupts

        with quiet_interrupts():
            import gc

            from tflrun.cli.dispatch import dispatch

            # What imports create lives until exit, so the collector need not search it.
            gc.freeze()
            status = dispatch(sys.argv[1:])
            gc.freeze()
            return status
    except KeyboardInterrupt:
        return 130  # as shells report SIGINT
