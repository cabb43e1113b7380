"""The studies of the FiBiNET papers, and the papers' protocols."""

from itertools import product
from typing import Any, NamedTuple


class Study(NamedTuple):
    """A question, and the model variants that answer it."""

    question: str
    variants: dict[str, dict[str, Any]]
    """Each variant's overrides of the project's FiBiNET. `kind` selects another architecture."""


def _vary_setting(setting: str, values: Any) -> dict[str, dict[str, Any]]:
    return {f"{setting} {value}": {setting: value} for value in values}


def _vary_head(variants: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    heads = {"deep": "fibinet", "shallow": "se-fm"}
    return {
        f"{head}, {name}": overrides | {"kind": kind}
        for head, kind in heads.items()
        for name, overrides in variants.items()
    }


_ABLATIONS: dict[str, dict[str, Any]] = {
    "whole": {},
    "No-SE": {"branches": "raw"},
    "No-BI": {"combination": "00", "pairs": False},
    "neither": {"branches": "raw", "combination": "00", "pairs": False},
}
STUDIES = {
    "combination": Study(
        "Bilinear (1) or Hadamard (0) products, in the raw branch and in the SENET branch?",
        _vary_head(_vary_setting("combination", ["00", "01", "10", "11"])),
    ),
    "bilinear": Study(
        "One W for all pairs, one for each left field, or one for each pair?",
        _vary_head(_vary_setting("sharing", ["all", "each", "interaction"])),
    ),
    "embedding": Study(
        "How large should an embedding be?", _vary_setting("dim", range(10, 51, 10))
    ),
    "squeeze": Study(
        "How should SENET squeeze a field?", _vary_setting("squeeze", ["mean", "max", "sum"])
    ),
    "excitation": Study(
        "Which two activations should SENET use?",
        {", ".join(p): {"excitation": p} for p in product(["relu", "sigmoid", "tanh"], repeat=2)},
    ),
    "reduction": Study(
        "Which reduction ratio should SENET use?", _vary_setting("reduction", range(1, 6))
    ),
    "depth": Study("How many layers should the MLP have?", _vary_setting("depth", range(1, 6))),
    "width": Study(
        "How wide should the MLP be?", _vary_setting("width", [100, 200, 400, 800, 1600])
    ),
    "ablation": Study("What do SENET and the bilinear layer add?", _vary_head(_ABLATIONS)),
    "fibinetpp": Study(
        "How do FiBiNET and FiBiNET++ compare in size, speed and AUC?",
        {"FiBiNET": {}, "FiBiNET++": {"kind": "fibinetpp"}},
    ),
}


class Protocol(NamedTuple):
    """A paper's overrides of the dataset, model and training settings."""

    dataset: dict[str, Any]
    model: dict[str, Any]
    training: dict[str, Any]


def _create_protocol(
    test_share: float, min_count: int, dim: int, width: int, batch_size: int
) -> Protocol:
    # The papers name no validation rows. Early stopping needs some, so 2% are taken from training.
    split = {"split": "random", "test_share": test_share, "validation_share": 0.02}
    unregularized = {
        "vector_l2": 0,
        "linear_l2": 0,
        "id_dropout": 0,
        "averaging": 0,
        "calibrate": False,
    }
    return Protocol(
        split | {"min_count": min_count, "numbers": "bins", "window_days": None},
        {"dim": dim, "hidden": (width,) * 3, "dropout_by": "row"},
        unregularized | {"batch_size": batch_size, "learning_rate": 1e-4, "table_updates": "dense"},
    )


PROTOCOLS = {
    "criteo": _create_protocol(0.1, 11, 10, 400, 1000),
    "avazu": _create_protocol(0.2, 5, 50, 2000, 500),
}
