"""Writes the routine for a sequential kernel, with its variables in registers.

LLVM's optimizer does not run, so the phi nodes are placed here. Structured control flow makes that
simple: a loop or a branch needs one for each outer variable that its body assigns.
"""

from tflrun.backends.cpu.llvm.access import LANE
from tflrun.backends.cpu.llvm.emitter import Emitter
from tflrun.backends.cpu.llvm.legalize import legalize
from tflrun.backends.cpu.llvm.routine import Bindings, Frame, Routine
from tflrun.backends.cpu.llvm.writer import Offset, Value, literal, load_instruction
from tflrun.backends.cpu.target import Target
from tflrun.ir.expr import Expr, substitute
from tflrun.ir.index import Index, coordinate
from tflrun.ir.kernel import Kernel, Store
from tflrun.ir.sequential import (
    POSITION,
    Assign,
    Block,
    If,
    Loop,
    SequentialKernel,
    Write,
    statements,
)
from tflrun.ir.sizes import hint, is_free


def write_sequential(kernel: Kernel, target: Target, label: str) -> Routine:
    legal = legalize(kernel)
    assert isinstance(legal, SequentialKernel)
    code = _SequentialFrame(target)
    for buffer in (*legal.reads, *legal.writes):  # in the entry block, which dominates every use
        code.pointer(buffer, Offset())
    code.block(legal.body, {})
    return code.finish(kernel, label, [], 1, hint(kernel.flops))


class _SequentialFrame(Frame):
    """All statements go in the writer's outermost scope, so nothing is hoisted out of them.

    Common subexpressions are shared only up to the next store or label.
    """

    def load(self, pointer: Value, element: str, lanes: int = 1) -> Value:
        """Load without promising LLVM that the memory never changes."""
        return self.pure(element, lanes, load_instruction(pointer, element, lanes), pointer)

    def block(self, block: Block, bound: Bindings) -> None:
        """Emit statements, and update `bound` to the variables' values after them."""
        for statement in block:
            match statement:
                case Assign(name, value):
                    bound[name] = Offset(self._value(value, bound))
                case Write():
                    self._write(statement, bound)
                case If():
                    self._if(statement, bound)
                case Loop():
                    self._loop(statement, bound)

    def _value(self, expr: Expr, bound: Bindings) -> Value:
        return Emitter(self, 1, bound).value(expr)

    def _write(self, write: Write, bound: Bindings) -> None:
        def store(first: Index | int, lanes: int, bound: Bindings) -> None:
            at = {POSITION: coordinate(LANE, lanes) + first}
            address, value = substitute([write.address, write.value], at)
            assert isinstance(address, Index)
            Emitter(self, lanes, bound).store([Store(write.buffer, address, value)])

        # The last vector is shorter. Stepping back, as a map does, would repeat an update.
        lanes = self.target.vector_bytes // 4
        if is_free(write.extent):
            lanes = 1
        vectors, rest = divmod(write.extent, lanes)
        if vectors:
            with self.loop(0, vectors) as loop:
                store(coordinate(POSITION, vectors) * lanes, lanes, bound | {POSITION: loop.index})
        if rest:
            store(vectors * lanes, rest, bound)
        self._scopes[0].known.clear()

    def _if(self, branch: If, bound: Bindings) -> None:
        then, after, inner = self._name(), self._name(), dict(bound)
        skipped = self._branch(self._value(branch.condition, bound), then, after)
        self.block(branch.body, inner)
        taken = self._jump(after)
        self._label(after)
        for name in _assigned(branch.body, bound):
            old, new = self.materialize(bound[name]), self.materialize(inner[name])
            bound[name] = Offset(self.here(old.element, 1, _phi(old, skipped, new, taken)))

    def _loop(self, loop: Loop, bound: Bindings) -> None:
        head, test, body, after = (self._name() for _ in range(4))
        initial = {name: self.materialize(bound[name]) for name in _assigned(loop.body, bound)}
        initial[loop.counter] = literal(0)
        phis = {name: Value("%" + self._name(), value.element) for name, value in initial.items()}
        bound.update({name: Offset(phi) for name, phi in phis.items()})
        entry = self._jump(head)
        self._label(head)
        place = len(self._scopes[0].lines)

        inner, counter = dict(bound), phis[loop.counter]
        self._branch(self.binary("icmp ult", counter, loop.limit), test, after)
        self._branch(self._value(loop.condition, inner), body, after)
        self.block(loop.body, inner)
        inner[loop.counter] = Offset(self.binary("add nsw", counter, 1))
        latch = self._jump(head)
        self._label(after)
        self._scopes[0].lines[place:place] = [
            f"{phi.name} = {_phi(initial[name], entry, self.materialize(inner[name]), latch)}"
            for name, phi in phis.items()
        ]

    def _branch(self, condition: Value, then: str, otherwise: str) -> str:
        """End the basic block, continue in `then`, and return the label of the one that ended."""
        ended = self._scopes[0].label
        self.effect(f"br {condition}, label %{then}, label %{otherwise}")
        self._label(then)
        return ended

    def _jump(self, label: str) -> str:
        """End the basic block, and return its label."""
        self.effect(f"br label %{label}")
        return self._scopes[0].label

    def _label(self, label: str) -> None:
        self.effect(f"{label}:")
        self._scopes[0].label = label
        self._scopes[0].known.clear()


def _assigned(body: Block, bound: Bindings) -> list[str]:
    """Return the variables, declared outside a block, that it assigns."""
    names = dict.fromkeys(s.name for s in statements(body) if isinstance(s, Assign))
    return [name for name in names if name in bound]


def _phi(first: Value, first_label: str, second: Value, second_label: str) -> str:
    return f"phi {first.type} [{first.name}, %{first_label}], [{second.name}, %{second_label}]"
