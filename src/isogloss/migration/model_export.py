"""Exporting an encoder followed by its maps, as a model that sentence-transformers loads without isogloss."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from isogloss.core.arrays import Floats
from isogloss.core.errors import InputError, import_optional
from isogloss.formats.files.outputs import wrap_write_errors
from isogloss.reranking.encoder import load_model

log = logging.getLogger(__name__)


def export_encoder(
    encoder: str,
    maps: Mapping[str, tuple[Floats, Floats]],
    fitted_input: Mapping[str, Any],
    prompts: Sequence[str] | None,
    directory: Path,
) -> None:
    """Write the model `encoder`, followed by `maps` and a normalization, to the new or empty `directory`, atomically.

    Args:
        encoder: A sentence-transformers model, by name or directory.
        maps: (weight, bias) by role, from `compute_affine_maps`. With a "document" map, the model routes by task.
        fitted_input: What `migrate` recorded about the vectors that the maps take: "encoder", "prompts", "is_unit".
        prompts: The (query, document) prefixes. The default is the recorded ones, or else the model's own.
        directory: The output.
    """
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InputError(f"Cannot write the model to {directory}: it must be a new or empty directory.")
    if (recorded := fitted_input.get("encoder")) not in {None, encoder}:
        log.warning(f"The maps were fitted on {recorded}. They are wrong for {encoder}, unless it is the same model.")
    model, torch = load_model(encoder).float(), import_optional("torch", extra="encoder")
    modules = import_optional("sentence_transformers.sentence_transformer.modules", extra="encoder")
    if (actual := model.get_embedding_dimension()) != (expected := len(maps[""][0])):
        raise InputError(f"The map takes {expected} dimensions, but {encoder} produces {actual}.")

    def build_layer(weight: Floats, bias: Floats) -> object:
        parameters = {"init_weight": torch.tensor(weight.T.copy()), "init_bias": torch.tensor(bias)}
        return modules.Dense(*weight.shape, activation_function=torch.nn.Identity(), **parameters)

    if fitted_input.get("is_unit"):
        model.append(modules.Normalize())
    layer = build_layer(*maps[""])
    if "document" in maps:
        # `encode` takes the document route: that costs a query a little recall, whereas the reverse harms the index.
        layer = modules.Router.for_query_document([layer], [build_layer(*maps["document"])], default_route="document")
    model.append(layer).append(modules.Normalize())
    if pair := prompts or fitted_input.get("prompts"):
        model.prompts |= dict(zip(("query", "document"), pair, strict=True))
    if model.prompts.get("document"):
        model.default_prompt_name = "document"
    model.similarity_fn_name = "cosine"
    destination = directory.resolve()
    with wrap_write_errors(directory), TemporaryDirectory(".partial", ".", destination.parent) as staging:
        model.save(str(staged := Path(staging, "model")), create_model_card=False)
        if destination.exists():
            destination.rmdir()
        staged.rename(destination)
