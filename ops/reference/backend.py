"""The backend that takes every op, and runs it slowly in NumPy."""

from collections.abc import Sequence

from edgepool.ops.compiler.evaluation import evaluate
from edgepool.ops.compiler.primitives import Op
from edgepool.ops.errors import RowError
from edgepool.ops.runtime.backend import Buffer, Workload
from edgepool.ops.runtime.host import HostBackend, elements


class ReferenceBackend(HostBackend):
    name = "reference"

    @staticmethod
    def validate(op: Op) -> str | None:
        return None

    def workload(self, op: Op) -> Workload:
        return _ReferenceWorkload(self, op)


class _ReferenceWorkload(Workload):
    def attach(
        self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None
    ) -> None:
        self._inputs = [
            tensor.array if buffer is None else tensor.over(elements(buffer))
            for tensor, buffer in zip(self.op.inputs, inputs, strict=True)
        ]
        self._output = self.op.output.over(elements(output))

    def launch(self) -> None:
        try:
            self._output[...] = evaluate(self.op, self._inputs)
        except RowError as error:
            raise RowError(f"{self.id}: {error}") from None
