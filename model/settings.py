"""The settings of each model and of the trainer. Imports no torch."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Sharing = Literal["all", "each", "interaction"]
Squeeze = Literal["mean", "max", "sum"]
Activation = Literal["relu", "sigmoid", "tanh"]


def _declare_range(default: Any, low: float, high: float = float("inf")) -> Any:
    """Declare a setting whose value, or each of whose values, is from `low` to `high`."""
    if isinstance(default, dict):
        return field(default_factory=dict, metadata={"bounds": (low, high)})
    return field(default=default, metadata={"bounds": (low, high)})


@dataclass(frozen=True)
class BoundedSettings:
    """Settings that check their bounds on construction."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if "bounds" not in setting.metadata or value is None:
                continue
            low, high = setting.metadata["bounds"]
            if isinstance(value, dict):
                value = tuple(value.values())
            for number in value if isinstance(value, tuple) else (value,):
                if not low <= number <= high:
                    limit = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
                    raise ValueError(f"{setting.name} is {number}; it must be {limit}")


@dataclass(frozen=True)
class TrainingConfig(BoundedSettings):
    """The trainer's settings. All models have the same defaults, so that comparisons are fair."""

    seed: int = _declare_range(0, 0)
    epochs: int = _declare_range(12, 1)
    """The maximum number of epochs; early stopping usually ends sooner."""
    batch_size: int | None = _declare_range(None, 1)
    """By default it grows with the data, from 64 to 1,024."""
    learning_rate: float = _declare_range(1e-3, 0)
    """Adam's step size, for everything outside the embedding tables."""
    weight_decay: float = _declare_range(0.0, 0)
    """Decoupled decay of the matrices outside the embedding tables."""
    table_learning_rate: float = _declare_range(0.025, 0)
    """Adagrad's step size, for the rows of the embedding tables."""
    vector_l2: float | None = _declare_range(None, 0)
    """L2 penalty on embeddings, against the summed loss, so more data outweighs it.

    The default depends on the model; see `ArchitectureSpec`.
    """
    linear_l2: float = _declare_range(10.0, 0)
    """The same for the weights of the linear term."""
    id_dropout: float = _declare_range(2.0, 0)
    """An id with this count is replaced by `RARE` half of the time, which trains that row."""
    keep_negatives: float = _declare_range(1.0, 0.001, 1)
    """The fraction of non-clicks sampled for each epoch. Probabilities are corrected for it."""
    warm_start: bool = False
    """Continue from the previous run's weights, on the days that are new since."""
    checks_per_epoch: int = _declare_range(4, 1)
    """How often in an epoch the validation rows are scored."""
    patience: int = _declare_range(4, 1)
    """Stop after this many checks without a better validation loss."""
    averaging: float = _declare_range(0.6, 0, 0.99)
    """The momentum of the weights' moving average over checks; 0 disables averaging."""
    calibrate: bool = True
    """Fit a slope and a shift to the logits on the validation rows."""
    table_updates: Literal["rows", "dense"] = "rows"
    """`dense` updates the tables with Adam too, as the papers do. It is far slower."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 where the hardware multiplies it natively."""


@dataclass(frozen=True)
class LR(BoundedSettings):
    """Logistic regression has no settings."""


@dataclass(frozen=True)
class FFM(BoundedSettings):
    dim: int = _declare_range(4, 1)


@dataclass(frozen=True)
class FM(BoundedSettings):
    dim: int = _declare_range(10, 1)
    """The embedding size, k."""
    dims: dict[str, int] = _declare_range({}, 1)
    """Other sizes for some fields. A model that needs equal sizes projects them to `dim`."""


@dataclass(frozen=True)
class AFM(FM):
    attention: int = _declare_range(8, 1)
    """Hidden size of the attention network."""


@dataclass(frozen=True)
class Deep(FM):
    hidden: tuple[int, ...] = _declare_range((400, 400, 400), 1)
    dropout: float = _declare_range(0.5, 0, 0.95)
    dropout_by: Literal["batch", "row"] = "batch"
    """`batch` drops the same units for all rows of a batch and never computes them."""


@dataclass(frozen=True)
class WideDeep(Deep):
    crosses: tuple[tuple[str, ...], ...] = ()
    """Groups of categorical fields whose combinations each get a weight."""
    cross_rows: int = _declare_range(100_003, 2, 2**31 - 1)
    """Each cross is hashed into this many weights."""


@dataclass(frozen=True)
class DCN(Deep):
    cross_layers: int = _declare_range(3, 1)


@dataclass(frozen=True)
class XDeepFM(Deep):
    cin: tuple[int, ...] = _declare_range((100, 100, 100), 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cin:
            raise ValueError("cin needs at least one layer")


@dataclass(frozen=True)
class DIN(Deep):
    attention: int = _declare_range(32, 1)


@dataclass(frozen=True)
class Branches(FM):
    """The settings that deep and shallow FiBiNET share."""

    sharing: Sharing = "all"
    """One W for `all` pairs, for `each` left field, or per `interaction`."""
    combination: Literal["00", "01", "10", "11"] = "11"
    """Bilinear (1) or Hadamard (0) products, for the raw branch and then the SENET branch."""
    branches: Literal["both", "raw", "senet"] = "both"
    """`raw` is the No-SE ablation. With `senet`, nothing bypasses SENET's field weights."""
    squeeze: Squeeze = "mean"
    reduction: int = _declare_range(3, 1)
    excitation: tuple[Activation, Activation] = ("relu", "relu")


@dataclass(frozen=True)
class SEFM(Branches):
    head: Literal["sum", "weighted"] = "sum"
    """Sum the products, or learn a weight for each pair."""


@dataclass(frozen=True)
class FiBiNET(Branches, Deep):
    pairs: bool = True
    """False feeds the embeddings themselves to the MLP: the No-BI ablation."""
    linear_on_pairs: bool = False
    """Add a linear term on the products."""


@dataclass(frozen=True)
class FiBiNETPlusPlus(Deep):
    dropout: float = _declare_range(0.0, 0, 0.95)
    sharing: Sharing = "all"
    compressed: int = _declare_range(50, 1)
    """The output size m of the linear layer on the pairs' scores."""
    groups: int = _declare_range(2, 1)
    reduction: int = _declare_range(3, 1)


@dataclass(frozen=True)
class ArchitectureSpec:
    """A built-in architecture: its settings class, its model class and its defaults."""

    settings: type[BoundedSettings]
    class_path: str
    """`module:Class` within `architectures`."""
    starts_from: str | None = None
    """The architecture whose trained weights initialize this one."""
    vector_l2: float = 100.0
    """The default penalty. It is lower for models that learn only through products of vectors."""


ARCHITECTURES = {
    "lr": ArchitectureSpec(LR, "lr:LR"),
    "fm": ArchitectureSpec(FM, "fm:FM", vector_l2=60),
    "ffm": ArchitectureSpec(FFM, "ffm:FFM", vector_l2=30),
    "afm": ArchitectureSpec(AFM, "afm:AFM", vector_l2=60),
    "se-fm": ArchitectureSpec(SEFM, "se_fm:SEFM", vector_l2=30),
    "fnn": ArchitectureSpec(Deep, "fnn:FNN", starts_from="fm"),
    "wide-deep": ArchitectureSpec(WideDeep, "wide_deep:WideDeep"),
    "dcn": ArchitectureSpec(DCN, "dcn:DCN"),
    "deepfm": ArchitectureSpec(Deep, "deepfm:DeepFM"),
    "xdeepfm": ArchitectureSpec(XDeepFM, "xdeepfm:XDeepFM"),
    "din": ArchitectureSpec(DIN, "din:DIN"),
    "fibinet": ArchitectureSpec(FiBiNET, "fibinet:FiBiNET", vector_l2=15),
    "fibinetpp": ArchitectureSpec(FiBiNETPlusPlus, "fibinetpp:FiBiNETPlusPlus"),
}
