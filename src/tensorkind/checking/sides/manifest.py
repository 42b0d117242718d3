"""What a recording's metadata says about its tensors."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkind.errors import FileError
from tensorkind.files.store import TensorFile
from tensorkind.models.graph import Role

METADATA_KEY = "tensorkind.recording"
VERSION = 1
INVENTED_KEY = "tensorkind.recording.invented"  # present if the inputs were generated
# Marks an output as it was in the run that exposed the inner tensors, where that moved it.
EXPOSED = " (with layers exposed)"


@dataclass(frozen=True)
class Manifest:
    """What a recording's metadata says. With several samples, every tensor has a leading axis for them."""

    samples: int
    inputs: Sequence[str]
    outputs: Sequence[str]
    layers: Sequence[str]
    precision: float | None
    operators: Sequence[tuple[str, str, Sequence[str], Sequence[str]]] = ()  # type, role, reads and writes
    signature: str | None = None
    is_invented: bool = False

    def metadata(self) -> dict[str, str]:
        fields = {"version": VERSION, **vars(self)}
        mark = {INVENTED_KEY: "true"} if fields.pop("is_invented") else {}
        return {METADATA_KEY: json.dumps(fields), **mark}

    @classmethod
    def read(cls, file: TensorFile) -> Manifest | None:
        if METADATA_KEY not in file.metadata:
            return None
        try:
            fields = json.loads(file.metadata[METADATA_KEY])
            if fields.pop("version") > VERSION:
                raise FileError(f"{file.path} was recorded by a newer tensorkind. Upgrade to read it.")
            manifest = cls(**fields)
            # `convert --include` may have left tensors out.
            present = {role: [n for n in fields[role] if n in file] for role in ("inputs", "outputs", "layers")}
            precision = None if manifest.precision is None else float(manifest.precision)
            operators = [
                (str(kind), Role[role].name, list(map(str, reads)), list(map(str, writes)))
                for kind, role, reads, writes in manifest.operators
            ]
            return cls(
                max(int(manifest.samples), 1),
                precision=precision,
                operators=operators,
                signature=manifest.signature and str(manifest.signature),
                is_invented=INVENTED_KEY in file.metadata,
                **present,
            )
        except ValueError, TypeError, KeyError, AttributeError, RecursionError:
            raise FileError(f"{file.path}: its {METADATA_KEY} metadata is damaged.") from None
