"""The IR's rules, as checks. The tests and `inspect --ir` run them after every pass."""

from tflrun.errors import Error
from tflrun.ir.blocks import basic_blocks
from tflrun.ir.buffer import Buffer
from tflrun.ir.expr import TRUE, Expr, walk
from tflrun.ir.graph import Graph, Module, Tensor
from tflrun.ir.index import Index
from tflrun.ir.kernel import ACCUMULATOR, Contract, Kernel, Segment, Window
from tflrun.ir.layout import Layout
from tflrun.ir.reduction import STEP
from tflrun.ir.types import BOOL


class InvalidIR(Error):
    """A pass has broken a rule. This is a fault in tflrun, never in the model."""

    exit_status = 4


def verify(ir: Module | Segment, after: str) -> None:
    """Raise `InvalidIR`, naming the pass `after`, if the IR breaks a rule."""
    try:
        if isinstance(ir, Segment) and ir.jumps:
            _verify_blocks(ir)
        elif isinstance(ir, Segment):
            _verify_segment(ir)
        else:
            for graph in ir.graphs:
                if graph.refusal is None:
                    _verify_graph(graph)
    except InvalidIR as error:
        raise InvalidIR(f"the pass {after!r} left invalid IR: {error}") from None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InvalidIR(problem)


def _verify_graph(graph: Graph) -> None:
    """Every tensor is a constant or is assigned once, before its first use."""
    assigned: set[Tensor] = {*graph.inputs, *(slot.before for slot in graph.state)}
    for node in graph.nodes:
        for tensor in filter(None, node.inputs):
            known = tensor in assigned or tensor.data is not None
            _require(known, f"{node} reads tensor {tensor.index} before it is assigned")
        for tensor in node.outputs:
            fresh = tensor not in assigned and tensor.data is None
            _require(fresh, f"{node} assigns tensor {tensor.index}, which has a value")
            assigned.add(tensor)
    for tensor in (*graph.outputs, *(slot.after for slot in graph.state)):
        known = tensor in assigned or tensor.data is not None
        _require(known, f"tensor {tensor.index} is a result, but is never assigned")


def _verify_blocks(segment: Segment) -> None:
    """Each basic block is a valid segment, and reads only what an earlier one has written."""
    blocks, written = basic_blocks(segment), set(segment.inputs)
    for number, (block, jump) in enumerate(zip(blocks, (*segment.jumps, None), strict=True)):
        _verify_segment(block)
        written.update(buffer for kernel in block.kernels for buffer in kernel.writes)
        needed = [*block.inputs, *(jump.buffers if jump else (v.buffer for v in segment.outputs))]
        _require(written.issuperset(needed), f"block {number} needs a buffer that is not written")
        if jump:
            _require(0 <= number + jump.distance < len(blocks), f"jump {number} leads nowhere")
            targets = {target for target, _ in jump.moves}
            for target, source in jump.moves:
                fits = (target.size, target.dtype) == (source.size, source.dtype)
                _require(fits and source not in targets, f"jump {number} has an invalid move")


def _verify_segment(segment: Segment) -> None:
    outputs = {view.buffer for view in segment.outputs}
    read_only = set(segment.inputs) - outputs
    written: set[Buffer] = set(segment.inputs)
    read: set[Buffer] = set()
    for number, kernel in enumerate(segment.kernels):
        try:
            _verify_kernel(kernel)
            for buffer in kernel.reads:
                known = buffer in written or buffer.data is not None
                _require(known, "it reads a buffer that nothing has written")
            read.update(kernel.reads)
            for buffer in kernel.writes:
                _require(buffer.data is None, "it writes a constant")
                _require(buffer not in read_only, "it writes an input that is not an output")
                _require(buffer not in read, "it writes a buffer that has been read")
            written.update(kernel.writes)
        except InvalidIR as error:
            operators = ", ".join(map(str, kernel.nodes)) or kernel.label
            raise InvalidIR(f"kernel {number} ({operators}): {error}") from None
    for number, view in enumerate(segment.outputs):
        _require(view.buffer in written, f"output {number} is never written")
        whole = view.layout.is_dense and view.size == view.buffer.size
        _require(whole, f"output {number} is not a whole, dense buffer")


def _verify_kernel(kernel: Kernel) -> None:
    if kernel.kind == "sequential":
        from tflrun.ir.sequential_verifier import broken_rules

        for problem in broken_rules(kernel):
            raise InvalidIR(problem)
        return
    _require(kernel.stores and kernel.size, "it does nothing")
    if isinstance(core := kernel.core, Contract | Window):
        fits = kernel.shape[-3:-1] == tuple(core.sliding.output)
        _require(fits, "its shape differs from its core's")
    elif core:
        _require(core.fits(kernel.shape), "its core's operands do not fit it")
    bound = {f"i{axis}" for axis in range(len(kernel.shape))} | ({ACCUMULATOR} if core else set())
    for root in kernel.expressions:
        _require(root.variables <= bound, f"it uses the unbound {sorted(root.variables - bound)}")
    for expr in walk(kernel.expressions):
        if expr.op == "coordinate" and expr.payload[0] != STEP:
            name, extent = expr.payload
            fits = extent == kernel.shape[int(name[1:])]
            _require(fits, f"{name} has the extent {extent}, which is not its axis's")
    for store in kernel.stores:
        value, buffer = store.value, store.buffer
        _require(value.dtype == buffer.dtype, f"it stores {value.dtype} into {buffer.dtype}")
        _verify_access(kernel, buffer, store.address, store.mask)
    for load in kernel.loads:
        _verify_access(kernel, load.payload, load.address, load.mask)


def _verify_access(kernel: Kernel, buffer: Buffer, address: Index, mask: Expr) -> None:
    _require(mask.dtype == BOOL, f"it has a mask of {mask.dtype}")
    # The range of an address is exact only if it is a plain sum of coordinates.
    if mask is TRUE and Layout.of(address, kernel.shape):
        span = f"elements {address.low} to {address.high} of {buffer.size}"
        _require(address.low >= 0 and address.high < buffer.size, f"it accesses {span}")
