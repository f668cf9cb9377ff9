"""Reads modules.json, where sentence-transformers lists the layers that follow a model."""

import hashlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from edgepool.extras import needs_extra
from edgepool.hub import beside
from edgepool.inputs.text_files import read_json
from edgepool.ops import layers
from edgepool.ops.compiler.tensor import Array
from edgepool.ops.errors import InputError
from edgepool.recipes.publisher import Settings

_BYPASS = "Export the model with its sentence_embedding output, or name one to pool with --outputs."
_MODES = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("root", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
"""Each pooling mode's name here and its flag in older files, in the order they are joined."""

_ACTIVATIONS = {
    "Identity": None,
    "Tanh": layers.Activation("TanH", 1.0, 1.0),
    "ReLU": layers.Activation("ReLu"),
    "GELU": layers.Activation("Gelu"),
    "SiLU": layers.Activation("Swish"),
    "Sigmoid": layers.Activation("Sigmoid"),
}
_DENSE_DEFAULTS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


class Weighted(NamedTuple):
    """A layer, and the constants that it takes after its input."""

    layer: layers.Layer
    weights: tuple[Array, ...] = ()


class SentenceModules:
    """The modules beside a model. Their own files are read only when they are asked for."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._path = beside(model, "modules.json")
        listed = read_json(self._path) if self._path else []
        try:
            self._modules = [(str(x["type"]), PurePosixPath(x["path"])) for x in listed]
        except (KeyError, TypeError):
            raise InputError(f"{self._path} is not a list of modules. Fetch it again.") from None

    def pooling(self, has_prefix: bool) -> tuple[str, ...]:
        """The ways to pool tokens, whose vectors are joined. None are known without the file."""
        folder = next((at for kind, at in self._modules if kind.endswith(".Pooling")), None)
        if folder is None:
            return ()
        config = Settings(self._file(folder / "config.json"))
        if has_prefix and config.get("include_prompt", bool) is False:
            raise InputError(f"include_prompt in {config.path} is not supported. {_BYPASS}")
        flagged = [
            m for m, (_, flag) in _MODES.items() if config.values.get(f"pooling_mode_{flag}")
        ]
        modes = config.values.get("pooling_mode") or flagged or "mean"
        modes = [str(mode) for mode in modes] if isinstance(modes, list) else [str(modes)]
        if unknown := [mode for mode in modes if mode not in _MODES]:
            raise InputError(f"The pooling {unknown[0]} in {config.path} is unknown. {_BYPASS}")
        return tuple(_MODES[mode][0] for mode in modes)

    def after_pooling(self) -> list[Weighted]:
        """Normalising at the end is left out, since every embedding gets that."""
        found: list[Weighted] = []
        unit, is_pooled = Weighted(layers.L2Normalization(axis=1)), False
        for place, (kind, folder) in enumerate(self._modules):
            name = kind.rpartition(".")[2]
            if kind.startswith("sentence_transformers.") and is_pooled:
                if name == "Dense":
                    found.append(self._dense(folder))
                elif name == "LayerNorm":
                    found.append(
                        Weighted(layers.LayerNormalization(), self._weights(folder, "norm"))
                    )
                elif name == "Normalize":
                    found.append(unit)
                elif name != "Dropout":
                    raise self._unsupported(kind)
            elif name == "Pooling" and kind.startswith("sentence_transformers."):
                is_pooled = True
            elif (place, name) != (0, "Transformer"):
                raise self._unsupported(kind)
        return found[:-1] if found and found[-1] is unit else found

    def _unsupported(self, kind: str) -> InputError:
        return InputError(f"The module {kind} in {self._path} is not supported there. {_BYPASS}")

    def _dense(self, folder: PurePosixPath) -> Weighted:
        config = Settings(self._file(folder / "config.json"))
        for key, default in _DENSE_DEFAULTS.items():
            if config.values.get(key) not in (None, default):
                raise InputError(f"{key} in {config.path} is not supported. {_BYPASS}")
        function = config.get("activation_function", str) or "torch.nn.Tanh"
        name = function.rpartition(".")[2]
        if name not in _ACTIVATIONS or not function.startswith("torch."):
            raise InputError(f"{function} in {config.path} is not supported. {_BYPASS}")
        layer = layers.FullyConnected(transpose_weights=True, activation=_ACTIVATIONS[name])
        return Weighted(layer, self._weights(folder, "linear"))

    def _weights(self, folder: PurePosixPath, layer: str) -> tuple[Array, ...]:
        with needs_extra("text", "modules.json"):
            import ml_dtypes  # noqa: F401  # Teaches NumPy bfloat16.
            from safetensors import SafetensorError
            from safetensors.numpy import load_file
        path = self._file(folder / "model.safetensors")
        try:
            tensors = load_file(path)
            arrays = tensors[f"{layer}.weight"], tensors.get(f"{layer}.bias")
        except (SafetensorError, OSError, KeyError) as error:
            raise InputError(f"Cannot read weights from {path}: {error}. Fetch it again.") from None
        return tuple(array.astype(np.float32) for array in arrays if array is not None)

    def _file(self, name: PurePosixPath) -> Path:
        if (path := beside(self._model, str(name))) is None:
            raise InputError(f"{self._path} needs {name}, which is missing. Fetch it. {_BYPASS}")
        return path


def digest(modes: tuple[str, ...], after: list[Weighted]) -> str:
    """Tells apart heads that give different results."""
    digest = hashlib.sha256(repr(modes).encode())
    for layer, weights in after:
        activation = getattr(layer, "activation", None)
        shapes = [array.shape for array in weights]
        digest.update(repr((layer.kind, activation and activation.function, shapes)).encode())
        for array in weights:
            digest.update(array.tobytes())
    return digest.hexdigest()
