"""The public tables that the benchmarks use, and how each is ingested from its own files."""

from harness import DATA_DIRECTORY, WORK_DIRECTORY

import bochner

TARGET_LAST, TARGET_FIRST = {"target": "last"}, {"target": "first"}
TABLES = {
    "australian": ("classification/australian.dat", {}),
    "balance": ("classification/balance.dat", {}),
    "monk-2": ("classification/monk-2.dat", {}),
    "titanic": ("classification/titanic.dat", {}),
    "pima": ("classification/pima.dat", {}),
    "sonar": ("classification/sonar.arff", {}),
    "spambase": ("classification/spambase.data.gz", TARGET_LAST),
    "spambase-keel": ("classification/spambase_keel.csv.gz", TARGET_LAST),
    "madelon": ("classification/madelon_*.data.gz", {"labels": "classification/madelon_*.labels"}),
    "usps": ("classification/usps.h5", {}),
    "mfeat-pix": ("classification/mfeat-pix.csv.gz", TARGET_LAST),
    "mfeat-fac": ("classification/mfeat-fac.csv.gz", TARGET_LAST),
    "cnae-9": ("classification/CNAE-9.data.gz", TARGET_FIRST),
    "magic": ("classification/magic04.data.gz", TARGET_LAST),
    "adult": ("classification/adult.*.gz", TARGET_LAST),
    "a9a": ("classification/a9a*.libsvm.gz", {}),
    "susy-sample": ("large/susy_sample.csv.gz", TARGET_FIRST),
    "higgs-sample": ("large/higgs_*.csv.gz", TARGET_FIRST),
    "california": ("regression/california_housing.csv.gz", {"target": "median_house_value"}),
    "casp": ("regression/CASP.csv.gz", TARGET_FIRST),
    "kin40k": ("regression/kin40k.csv.gz", TARGET_LAST),
    "airfoil": ("regression/airfoil_self_noise.dat", TARGET_LAST),
    "covertype": ("large/covtype.data.gz", TARGET_LAST),
}


def get_public_store(name: str, seed: int = 0, **options) -> bochner.Dataset:
    """The store of a table, made once for each seed and set of options."""
    path = WORK_DIRECTORY / "-".join([name, str(seed), *(f"{key}={value}" for key, value in options.items())])
    if path.exists():
        return bochner.open_dataset(path)
    source, own = TABLES[name]
    own = own | ({"labels": DATA_DIRECTORY / own["labels"]} if "labels" in own else {})
    return bochner.ingest(DATA_DIRECTORY / source, path, seed=seed, **own | options)
