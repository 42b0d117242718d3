"""A Hugging Face model, from a folder or from the hub. Only classes that come with `transformers` are used."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from tensorkind.dtypes import SCALARS, TensorSpec
from tensorkind.errors import FileError, InputError
from tensorkind.models.graph import Graph
from tensorkind.runtimes.hosted.function import signature_of
from tensorkind.runtimes.hosted.nesting import PASTS
from tensorkind.runtimes.hosted.protocol import Hosted
from tensorkind.runtimes.torch.module import TorchModule
from tensorkind.runtimes.torch.state import seeded

_TYPES = ("float32", "bfloat16", "float16", "float64")
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # in order of preference, with the indexes of their shards
_SHOWN_WEIGHTS = 3


def fetch(label: str, repository: str, revision: str | None) -> Path:
    """Downloads the configuration and one form of the weights."""
    from huggingface_hub import snapshot_download

    for weights in _WEIGHTS:
        try:
            folder = Path(snapshot_download(repository, revision=revision, allow_patterns=["config.json", weights]))
        except Exception as error:  # the hub client raises its own errors and those of its HTTP library
            reason = " ".join(str(error).split())
            raise FileError(f"Cannot fetch {label} from the Hugging Face hub: {reason}") from error
        if any(folder.glob(weights)):
            return folder
    raise FileError(f"{label} holds no PyTorch weights. For a file in it, write {label.rstrip('/')}/PATH.")


class HubModel(TorchModule):
    def __init__(self, module: Any, label: str, folder: Path, kernels: str, missing: list[str]) -> None:
        """`missing` names the weights that the folder lacks."""
        super().__init__(module, label)
        self._whole = module
        self.kernels = kernels
        self.files = tuple(path for name in ("config.json", *_WEIGHTS) for path in folder.glob(name))
        self.usual_inputs = _usual_inputs(module)
        if missing:
            listed = ", ".join(missing[:_SHOWN_WEIGHTS]) + ", ..." * (len(missing) > _SHOWN_WEIGHTS)
            self.notes += (f"{label} lacks {len(missing)} weights ({listed}), so those are random.",)

    @classmethod
    def load(cls, folder: Path, label: str, option: str | None) -> HubModel:
        """In float32, as exports mostly are, unless `option` names another type."""
        if (element := (option or _TYPES[0]).lower()) not in _TYPES:
            raise InputError(f"{label}: torch has no option {option!r}; expected one of {', '.join(_TYPES)}.")
        try:
            with _quietly(), seeded(torch.device("cpu")):
                kind, config = _described(folder, label)
                module, found = kind.from_pretrained(
                    folder,
                    config=config,
                    dtype=getattr(torch, element),
                    local_files_only=True,
                    trust_remote_code=False,
                    weights_only=True,
                    output_loading_info=True,
                )
        except FileError, MemoryError:
            raise
        except Exception as error:  # the loader raises whatever its parsers do
            raise FileError(f"{label} cannot be loaded: {' '.join(str(error).split())}") from error
        return cls(
            module.eval(), label, folder, f"torch:{element}" if option else "torch", sorted(found["missing_keys"])
        )

    def suited_to(self, other: Graph) -> Hosted:
        """An export may be of the encoder or the decoder alone, or of the model without its head."""
        inputs, outputs = (
            {other.public_names.get(s.name, s.name) for s in side} for side in (other.inputs, other.outputs)
        )
        part = self._whole
        if part.config.is_encoder_decoder and "decoder_input_ids" not in inputs:
            is_decoder = "encoder_hidden_states" in inputs
            part = partial(_decode, part) if is_decoder else part.get_encoder()
        elif "last_hidden_state" in outputs and "logits" not in outputs:
            part = part.base_model
        if part is not self._whole:
            self._target, self.signature = part, signature_of(getattr(part, "forward", part))
        return self


def _decode(
    model: Any,
    input_ids: Any,
    encoder_hidden_states: Any,
    encoder_attention_mask: Any = None,
    past_key_values: Any = None,
) -> Any:
    """An encoder-decoder model's second half, by the names that its exports use."""
    past = next(name for name in PASTS if name in signature_of(model.forward).parameters)
    return model(
        decoder_input_ids=input_ids,
        encoder_outputs=(encoder_hidden_states,),
        attention_mask=encoder_attention_mask,
        **{past: past_key_values},
    )


def _described(folder: Path, label: str) -> tuple[Any, Any]:
    """The model's class, and its configuration without the settings that would fetch or import other code."""
    settings = json.loads((folder / "config.json").read_bytes(), object_hook=_without_implementations)
    if settings.get("model_type") not in transformers.CONFIG_MAPPING:
        cause = "brings its own code, which is never run" if "auto_map" in settings else "is no model of transformers"
        raise FileError(f"{label} {cause}. Build the model in a script of your own, and check script.py:NAME.")
    if "quantization_config" in settings or (folder / "adapter_config.json").exists():
        raise FileError(
            f"{label} is quantised or holds an adapter, and loading those may fetch other code. "
            "Load it in a script of your own, and check script.py:NAME."
        )
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    named = (getattr(transformers, str(name), None) for name in settings.get("architectures") or ())
    kinds = (kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))
    return next(kinds, transformers.AutoModel), config


def _without_implementations(settings: dict[str, Any]) -> dict[str, Any]:
    """Such a setting may name a kernel on the hub."""
    return {key: value for key, value in settings.items() if "_implementation" not in key and "kernels" not in key}


@contextmanager
def _quietly() -> Iterator[None]:
    logging: Any = transformers.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _usual_inputs(module: Any) -> tuple[TensorSpec, ...]:
    config, main = module.config, module.main_input_name
    size = getattr(config, "image_size", 224)
    ids, floats = SCALARS["int64"], SCALARS["float32"]
    tokens = ["input_ids", "attention_mask"] + ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
    frames = 2 * getattr(config, "max_source_positions", 1500)  # a first convolution halves them
    shapes: dict[str, tuple[Any, ...]] = {
        "pixel_values": (getattr(config, "num_channels", 3), *(size if isinstance(size, list | tuple) else [size] * 2)),
        "input_features": (getattr(config, "num_mel_bins", 80), frames),
        "input_values": ("samples",),
    }
    inputs = [TensorSpec(ids, ("batch", "length"), name) for name in tokens if main == "input_ids"]
    inputs += [TensorSpec(floats, ("batch", *shapes[main]), main)] if main in shapes else []
    if inputs and config.is_encoder_decoder and "decoder_input_ids" in signature_of(module.forward).parameters:
        inputs.append(TensorSpec(ids, ("batch", "decoder_length"), "decoder_input_ids"))
    return tuple(inputs)
