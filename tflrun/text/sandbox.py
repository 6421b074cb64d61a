"""Renders a chat template. It runs as a script, in a process that exists only for that.

A template is code from a downloaded file. Jinja's sandbox keeps it from the system, but not from
looping or allocating without end. So this process has limits, and its parent has a timeout.

Requests and replies are lines of JSON. The first line holds the template, and gets no reply. Each
later one holds a conversation. An error is the last reply.
"""

import json
import signal
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

_MEMORY_BYTES = 512 << 20
_MOST_ADDED_CHARACTERS = 1 << 20


def main() -> None:
    setup = json.loads(sys.stdin.readline())
    sys.path[:] = setup["path"]
    _limit_resources(setup["seconds"])
    try:
        template = _compile(setup["template"])
        for request in sys.stdin:
            _limit_resources(setup["seconds"])
            text = _render(template, json.loads(request))
            if len(text) > 4 * len(request) + _MOST_ADDED_CHARACTERS:
                raise ValueError(f"it gave {len(text):,} characters")
            _reply(text=text.encode().decode())  # this refuses lone surrogates
    except MemoryError:
        _reply(error="it needs too much memory")
    except Exception as error:
        _reply(error=str(error)[:500] or type(error).__name__)


def _reply(**reply: str) -> None:
    print(json.dumps(reply), flush=True)


def _limit_resources(seconds: int) -> None:
    """Limit the memory, and allow this much more processor time."""
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even in C code
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with suppress(ValueError):  # the limit is lower already, or macOS refuses it
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))


def _compile(source: str) -> Any:
    """Compile a template with the settings and functions that Hugging Face's templates expect."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: object) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    environment.filters["tojson"] = lambda value, indent=None, **_: json.dumps(
        value, ensure_ascii=False, indent=indent
    )
    return environment.from_string(source)


def _render(template: Any, variables: dict[str, Any]) -> str:
    """Give each message's content as a string, or else as a list of parts, as LiteRT-LM does.

    A template that was written for parts fails on a string, or quietly leaves it out.
    """

    def attempt(as_parts: bool, last: str) -> str:
        messages = [*variables["messages"][:-1], {"role": "user", "content": last}]
        if as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return str(template.render(variables, messages=messages))

    failure: Exception | None = None
    for as_parts in (False, True):
        try:
            if "ProbeOfContent" in attempt(as_parts, "ProbeOfContent"):
                return attempt(as_parts, variables["messages"][-1]["content"])
        except Exception as error:
            failure = failure or error
    raise failure or ValueError("it leaves the user's message out")


if __name__ == "__main__":
    main()
