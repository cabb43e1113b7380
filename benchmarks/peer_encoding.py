"""From a raw Criteo file to encoded arrays with other libraries. `encoding.py` runs and times it.

    python benchmarks/peer_encoding.py fuxictr|pandas LOG.tsv DIR

It needs an environment of its own, with fuxictr, ray[data], polars<2, pandas and scikit-learn.
Both split 80/10/10 by position and pool the values that training saw once, as we do.
"""

import sys
from itertools import islice
from pathlib import Path

NUMBERS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
COLUMNS = ["label", *NUMBERS, *CATEGORIES]


def write_split_files(log: Path, directory: Path) -> None:
    """Write the three files with headers that FuxiCTR starts from. This is not timed."""
    with log.open() as lines:
        line_count = sum(1 for _ in lines)
        lines.seek(0)
        for subset, tenths in ("train", 8), ("valid", 1), ("test", 1):
            with (directory / f"{subset}.csv").open("w") as file:
                file.write("\t".join(COLUMNS) + "\n")
                file.writelines(islice(lines, line_count * tenths // 10))


def encode_with_fuxictr(log: Path, directory: Path) -> None:
    from fuxictr.preprocess import FeatureProcessor, build_dataset

    numbers = {"name": NUMBERS, "dtype": "float", "type": "numeric", "normalizer": "StandardScaler"}
    categories = {"name": CATEGORIES, "dtype": "str", "type": "categorical"}
    columns = [column | {"active": True} for column in (numbers, categories)]
    processor = FeatureProcessor(
        columns, {"name": "label", "dtype": "float"}, "out", str(directory)
    )
    paths = {
        f"{subset}_data": str(directory / f"{subset}.csv") for subset in ("train", "valid", "test")
    }
    build_dataset(processor, **paths, sep="\t", min_categr_count=2)


def encode_with_pandas(log: Path, directory: Path) -> None:
    import numpy as np
    import pandas as pd
    from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder

    rows = pd.read_csv(log, sep="\t", names=COLUMNS, dtype=dict.fromkeys(CATEGORIES, str))
    rows = rows.fillna(dict.fromkeys(NUMBERS, 0) | dict.fromkeys(CATEGORIES, ""))
    train = rows[: len(rows) * 8 // 10]
    encoder = OrdinalEncoder(
        min_frequency=2, handle_unknown="use_encoded_value", unknown_value=-1, dtype=np.int32
    )
    ids = encoder.fit(train[CATEGORIES]).transform(rows[CATEGORIES])
    numbers = MinMaxScaler().fit(train[NUMBERS]).transform(rows[NUMBERS]).astype(np.float32)
    np.savez(directory / "dataset.npz", ids=ids, numbers=numbers, labels=rows["label"].to_numpy())


if __name__ == "__main__":
    function = {
        "split": write_split_files,
        "fuxictr": encode_with_fuxictr,
        "pandas": encode_with_pandas,
    }[sys.argv[1]]
    function(Path(sys.argv[2]), Path(sys.argv[3]))
