"""What a job tells its user about the precision that it runs in."""

from edgepool.ops.immutable import immutable
from edgepool.ops.wire import travels


@travels
@immutable
class PrecisionReport:
    """`agreement` with float32 is at most 1, by `measure`, on `rows` that set no scale.

    Of the `products` that could multiply in 8 bits, `int8_products` do. `is_kept` says whether the
    agreement is as high as `auto` asks. `note` says why a precision was not used or not measured.
    """

    asked: str
    chosen: str = "float32"
    int8_products: int = 0
    products: int = 0
    measure: str | None = None
    agreement: float | None = None
    rows: int = 0
    calibration_rows: int = 0
    is_kept: bool | None = None
    note: str = ""
    float32_products: int = 0
    """How many stay in float32 though the rest of the model is in float16."""

    def __str__(self) -> str:
        words = self.chosen
        if self.int8_products:
            words += f" in {self.int8_products} of {self.products} products"
        if self.float32_products:
            words += f", with {self.float32_products} of {self.products} products in float32"
        if self.agreement is not None:
            words += f". Agreement with float32 on {self.rows} rows ({self.measure}): "
            words += f"{self.agreement:.4f}"
        return f"{words}. {self.note}".rstrip()
