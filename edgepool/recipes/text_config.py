"""What a text model's publisher says about its tokens: how many, in which case, and from where."""

import functools
import re
from pathlib import Path

from edgepool.ops.graph.frozen import FrozenGraph
from edgepool.ops.immutable import immutable
from edgepool.recipes.publisher import Settings, published
from edgepool.recipes.token_ports import ports_for

MAX_TOKENS = 2**17
_COUNT_FROM_PADDING = re.compile(
    r"roberta|camembert|mpnet|longformer|data2vec-text|^(ibert|luke|xmod|esm|lilt|markuplm)$"
)
"""Matches the types of model whose first position is the one after the padding token's id."""

_POSITION_TABLE = re.compile(r"\b(position_embeddings?|wpe)\.weight")


@immutable
class TextConfig:
    """The contents of config.json, tokenizer_config.json and sentence-transformers' two files."""

    model: Settings
    tokenizer: Settings
    sentences: Settings
    prompts: Settings

    @classmethod
    def beside(cls, model: str | None, tokenizer: Path | None) -> "TextConfig":
        """`tokenizer` is the file that the user named, if any."""
        ours = functools.partial(published, neighbours=(tokenizer, model))
        return cls(
            published("config.json", (model, tokenizer)),
            ours("tokenizer_config.json"),
            ours("sentence_bert_config.json"),
            ours("config_sentence_transformers.json"),
        )

    @property
    def prefix(self) -> str:
        """The prompt that sentence-transformers puts before each text unless told otherwise."""
        prompts = self.prompts.get("prompts", dict) or {}
        return str(prompts.get(self.prompts.get("default_prompt_name", str)) or "")

    def positions(self, graph: FrozenGraph) -> tuple[int, int | None]:
        """The first token's position, and how many tokens there are positions for, if known."""
        rows, kind = _position_rows(graph), self.model.get("model_type", str)
        if kind and _COUNT_FROM_PADDING.search(kind):
            padding = self.model.get("pad_token_id", int)
            first = 2 if padding is None else padding + 1
            rows = rows or self.model.get("max_position_embeddings", int)
        else:  # With no config, a table of 514 or 8,194 positions gives RoBERTa away.
            first = 2 if not kind and rows and rows % 64 == 2 else 0
        return first, rows and rows - first

    @property
    def limit(self) -> int | None:
        """The length that sentence-transformers would cut texts to."""

        def stated(settings: Settings, key: str) -> int | None:
            value = settings.get(key, int)
            return value if value and 0 < value < 2**30 else None

        others = (
            stated(self.tokenizer, "model_max_length"),
            stated(self.model, "max_position_embeddings"),
            stated(self.model, "n_positions"),
        )
        return stated(self.sentences, "max_seq_length") or min(filter(None, others), default=None)


def _position_rows(graph: FrozenGraph) -> int | None:
    """The number of learned position embeddings, where the graph shows its table of them."""
    positions = {port.name for port in ports_for(graph.inputs, "positions")}
    for node in graph.nodes:
        if node.kind == "Gather" and (table := graph.constants.get(node.inputs[0])) is not None:
            is_of_positions = node.inputs[1] in positions or _POSITION_TABLE.search(node.inputs[0])
            if is_of_positions and table.ndim == 2:
                return len(table)
    return None
