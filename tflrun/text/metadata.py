"""What a bundle says about its language model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tflrun.errors import ModelError
from tflrun.text.protos import parse
from tflrun.text.sampling import Sampling

if TYPE_CHECKING:
    from tflrun.bundles.bundle import Bundle

Phrase: TypeAlias = str | tuple[int, ...]  # a bundle gives tokens as text or as ids

_TOP_K, _TOP_P = 1, 2  # kinds of sampler; any other is greedy
_BIDIRECTIONAL = 2  # a kind of mask
_MOST_IN_STOPS = 8192  # matching them takes the square of this; real ones have a few hundred


class Metadata(NamedTuple):
    start: Phrase = ""
    stops: tuple[Phrase, ...] = ()
    pad: Phrase = ""
    template: str = ""  # in Jinja
    roles: Mapping[str, tuple[str, str]] = {}  # the text before and after a message of each role
    sampling: Sampling = Sampling()
    suppressed: tuple[int, ...] = ()
    max_tokens: int = 0
    carry: Mapping[str, str] = {}  # from each output of the cache to its input
    window: int = 0  # how many positions a layer with a sliding window sees


def read_metadata(bundle: Bundle | None) -> Metadata:
    metadata = Metadata()
    if bundle and (member := bundle.find("LLM metadata") or bundle.find("MediaPipe LLM metadata")):
        content = bundle.read(member)
        if member.kind == "MediaPipe LLM metadata" and parse("TaskProbe", content).stops:
            metadata = _from_task(parse("Task", content))
        else:
            metadata = _from_llm(parse("Llm", content))
    if sum(map(len, metadata.stops)) > _MOST_IN_STOPS:
        raise ModelError(f"the bundle's stop texts have over {_MOST_IN_STOPS:,} characters in all")
    if bundle and (member := bundle.find("executor metadata")):
        metadata = _with_executor(metadata, parse("Executor", bundle.read(member)).llm)
    return metadata


def _from_llm(llm: Any) -> Metadata:
    return Metadata(
        start=_phrase(llm.start),
        stops=tuple(filter(None, map(_phrase, llm.stops))),
        pad=_phrase(llm.pad),
        template=llm.template,
        roles=_roles(llm.roles),
        sampling=_sampling(llm.sampler),
        suppressed=tuple(llm.suppressed.ids),
        max_tokens=llm.max_tokens,
    )


def _from_task(task: Any) -> Metadata:
    if any(task.normalizations):
        raise ModelError("the bundle's tokenizer needs its bytes remapped, which is not supported")
    roles = _roles(task.roles)
    if not roles and task.HasField("turn"):  # its suffix also opens the answer
        roles = {"user": (task.turn.prefix, task.turn.suffix), "assistant": ("", task.stops[0])}
    start = (task.start_id,) if task.start_id > 0 else task.start
    return Metadata(start, tuple(filter(None, task.stops)), roles=roles)


def _with_executor(metadata: Metadata, executor: Any) -> Metadata:
    if executor.masks.kind == _BIDIRECTIONAL:
        raise ModelError("the model attends to later tokens; only causal models can generate text")
    carry = {state.prefill_output: state.prefill_input for state in executor.states}
    carry |= {state.decode_output: state.decode_input for state in executor.states}
    return metadata._replace(carry=carry, window=max(executor.masks.window, 0))


def _phrase(token: Any) -> Phrase:
    if min(token.ids.ids, default=0) < 0:
        raise ModelError("the bundle is damaged: its metadata has a negative token")
    return tuple(token.ids.ids) or str(token.text)


def _roles(roles: Any) -> dict[str, tuple[str, str]]:
    return {field.name: (role.prefix, role.suffix) for field, role in roles.ListFields()}


def _sampling(sampler: Any) -> Sampling:
    """Protobuf cannot tell a zero from a value that was left out, so zeros mean the defaults."""
    if sampler.kind not in (_TOP_K, _TOP_P):
        return Sampling()
    top_p = sampler.p if sampler.kind == _TOP_P else 0
    sampling = Sampling(sampler.temperature or 1.0, sampler.k, top_p or 1.0)
    sampling.check(ModelError, "the bundle's ")
    return sampling._replace(seed=sampler.seed % 2**32 or None)
