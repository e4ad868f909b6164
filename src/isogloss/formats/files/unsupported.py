"""Formats that are rejected by name, each with the line that converts it."""

import re
from pathlib import Path

from isogloss.core.errors import InputError

# Each pattern matches either the first bytes of a file, its name, or the name of an entry in a directory.
SIGNATURES = {
    rb"\x89HDF": "an HDF5 file. Convert it with np.save('x.npy', h5py.File(path)[dataset][:])",
    rb"PK\x03\x04[\s\S]{0,300}data\.pkl": "a PyTorch pickle. Convert it with "
    "np.save('x.npy', torch.load(path).float())",
    rb"PK\x03\x04[\s\S]{26}(indices|row)\.npy": "a sparse matrix. Convert it with np.save('x.npy', matrix.toarray())",
    rb"\x80[\x02-\x05](?![\s\S]{2}\0{4}\{)": "a pickle, which can run code. Load it yourself and call "
    "isogloss.save_vectors(vectors, 'x.parquet')",
    rb"SQLite format 3\0": "an SQLite database. Export it with sqlite3 -csv -header PATH 'SELECT ...' > x.csv",
    rb"(?i)\s*(<!doctype html|<html[ >\n][^\d-]|version https://git-lfs)": "a web page or a link. Download it again",
    rb"\s*(<\?xml |<!DOCTYPE |<(tmx|xliff|martif|tbx) \S+=)": "XML. Only TBX term bases are read, as .tbx or .xml. "
    "Convert other XML with pandas.read_xml(path).to_csv('x.csv')",
}
NAMES = {
    r".*\.[fi]vecs": "in the .fvecs format. Convert it with np.save('x.npy', faiss.contrib.vecs_io.fvecs_read(path))",
    r".*\.bvecs": "in the .bvecs format. Convert it with np.save('x.npy', faiss.contrib.vecs_io.bvecs_mmap(path))",
    r".*\.lance|_versions": "a Lance data set. Convert it with "
    "pyarrow.parquet.write_table(lance.dataset(path).to_table(), 'x.parquet')",
    r"_delta_log": "a Delta Lake table, which keeps deleted rows. Convert it with "
    "deltalake.DeltaTable(path).to_pandas().to_parquet('x.parquet')",
    r"\.hoodie|.*\.metadata\.json": "a Hudi or Iceberg table, which keeps deleted rows. Export it with "
    "spark.table(name).write.parquet('x')",
}


def reject_unsupported_format(path: Path, prefix: bytes = b"") -> None:
    """Raise InputError if the file or directory `path`, whose content starts with `prefix`, has a listed format."""
    entries = [*path.iterdir(), *path.glob("metadata/*.json")] if path.is_dir() else [path]
    matches = [advice for pattern, advice in SIGNATURES.items() if re.match(pattern, prefix)]
    matches += [advice for pattern, advice in NAMES.items() if any(re.fullmatch(pattern, e.name) for e in entries)]
    if matches:
        raise InputError(f"{path} is {matches[0]}.")
