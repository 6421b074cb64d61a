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

    Without `argv`, it runs the process's own command line, and takes over the handling of Ctrl-C.
    """
    if argv is not None:
        from tflrun.cli.dispatch import dispatch

        return dispatch(argv)
    try:
        from tflrun.cli.interrupts import quiet_interrupts

        with quiet_interrupts():
            import gc

            from tflrun.cli.head_start import prepare_opencl, prepare_python

            prepare_python(sys.argv[1:])
            prepare_opencl(sys.argv[1:])
            if sys.platform == "win32":
                from tflrun.cli.windows import prepare_streams

                prepare_streams()

            from tflrun.cli.dispatch import dispatch

            # What imports create lives until exit, so the garbage collector need not scan it.
            gc.freeze()
            status = dispatch(sys.argv[1:])
            gc.freeze()
            return status
    except KeyboardInterrupt:
        return 130  # as shells report SIGINT


def script() -> int:
    """The `tflrun` executable. Unlike `main`, it may end the process instead of returning."""
    status = main()
    from tflrun.cli.shutdown import exit_quickly

    exit_quickly(status)
    return status
