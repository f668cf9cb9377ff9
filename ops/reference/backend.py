"""The backend that takes every workload, slowly."""

from collections.abc import Sequence

from edgepool.ops.backend import Buffer, Workload
from edgepool.ops.errors import RowError
from edgepool.ops.host import HostBackend, elements
from edgepool.ops.primitives import Step
from edgepool.ops.reference.kernels import evaluate


class ReferenceBackend(HostBackend):
    name = "reference"

    @staticmethod
    def validate(step: Step) -> str | None:
        return None

    def workload(self, step: Step) -> Workload:
        return _ReferenceWorkload(self, step)


class _ReferenceWorkload(Workload):
    def attach(
        self, inputs: Sequence[Buffer | None], output: Buffer, scratch: Buffer | None
    ) -> None:
        self._inputs = [
            tensor.array if buffer is None else tensor.over(elements(buffer))
            for tensor, buffer in zip(self.step.inputs, inputs, strict=True)
        ]
        self._output = self.step.output.over(elements(output))

    def launch(self) -> None:
        try:
            self._output[...] = evaluate(self.step, self._inputs)
        except RowError as error:
            raise RowError(f"{self.id}: {error}") from None
