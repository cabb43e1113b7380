"""A bundle: an immutable trained model, with the encoder and the schema that it scores with."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fibinet.config.custom_models import hash_model_code
from fibinet.config.loading import load_settings_class
from fibinet.config.schema import Schema
from fibinet.dataset.encoded_dataset import DatasetMetadata, EncodedDataset
from fibinet.dataset.encoder import Encoder
from fibinet.errors import FibinetError
from fibinet.filesystem import check_format_version, format_json, read_files

FORMAT = 2
"""Format 2 adds optional keys to format 1."""
MANIFEST_FILE = "bundle.json"
_STORED_KEYS = {"config_fingerprint": "recipe", "dataset": "origin"}


class ModelCodeError(FibinetError):
    """A custom model's code is missing, or is not the code that its weights were trained with."""


@dataclass(frozen=True)
class BundleMember:
    """One network. A bundle's logit is the weighted sum of its members' logits."""

    name: str
    kind: str
    settings: dict[str, Any]
    training: dict[str, Any]
    weight: float = 1.0
    code_hash: str | None = None
    """The hash of a custom model's code. Format 1 did not record it."""

    @property
    def file(self) -> str:
        """The name of the file that holds the member's weights."""
        return f"{self.name}.safetensors"

    def load_settings_class(self, root: Path) -> type[Any]:
        """Import the member's settings class, from under `root` for a custom model.

        Raises:
            ModelCodeError: If the code cannot be imported, or was edited after training.
        """
        try:
            settings_class = load_settings_class(self.kind, root)
        except FibinetError as error:
            raise ModelCodeError(str(error)) from error
        if self.code_hash and self.code_hash != (code_hash := hash_model_code(self.kind)):
            raise ModelCodeError(
                f'{self.name} was trained with code hash {self.code_hash} of "{self.kind}", but '
                f"this process imported {code_hash}. Restore that code and restart, or run "
                "`dvc repro` to train and promote the edited model."
            )
        return settings_class


@dataclass(frozen=True)
class BundleManifest:
    """The contents of `bundle.json`."""

    name: str
    config_fingerprint: str
    """Equal for two bundles that differ only in their training data."""
    members: list[BundleMember]
    metrics: dict[str, float]
    dataset: DatasetMetadata

    @classmethod
    def from_json(cls, data: bytes) -> BundleManifest:
        """Parse a manifest of any supported format."""
        document = check_format_version(json.loads(data), FORMAT, "The model")
        values = {name: document[_STORED_KEYS.get(name, name)] for name in cls.__match_args__}
        values["members"] = [BundleMember(**member) for member in values["members"]]
        values["dataset"] = DatasetMetadata(**values["dataset"])
        return cls(**values)

    def to_json(self) -> bytes:
        """Serialize the manifest in the current format."""
        document = {_STORED_KEYS.get(name, name): value for name, value in asdict(self).items()}
        return format_json({"format": FORMAT} | document).encode()


@dataclass(frozen=True)
class Bundle:
    """A bundle's files, in memory, so that the verified bytes are the ones that are used."""

    files: Mapping[str, bytes]

    @classmethod
    def assemble(
        cls, manifest: BundleManifest, dataset: EncodedDataset, weights: Mapping[str, bytes]
    ) -> Bundle:
        """Combine a manifest, the dataset's encoder, and the members' weight files by name."""
        return cls({MANIFEST_FILE: manifest.to_json(), **dataset.encoder_files, **weights})

    @classmethod
    def read(cls, directory: Path) -> Bundle:
        """Read the bundle in `directory`."""
        return cls(read_files(directory))

    @cached_property
    def manifest(self) -> BundleManifest:
        return BundleManifest.from_json(self.files[MANIFEST_FILE])

    @cached_property
    def schema(self) -> Schema:
        return Schema.from_dict(self.manifest.dataset.schema)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.from_files(self.files)

    @cached_property
    def checksum(self) -> str:
        """The first 16 digits of `sha256sum * | sha256sum` in the bundle's directory."""
        lines = (
            f"{hashlib.sha256(data).hexdigest()}  {name}\n"
            for name, data in sorted(self.files.items())
        )
        return hashlib.sha256("".join(lines).encode()).hexdigest()[:16]

    @cached_property
    def version(self) -> str:
        return f"{self.manifest.name}-{self.checksum}"

    def verify_code(self, root: Path) -> None:
        """Raise `ModelCodeError` unless the project at `root` has each member's code, unedited."""
        for member in self.manifest.members:
            member.load_settings_class(root)
