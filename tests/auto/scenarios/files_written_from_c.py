"""Files that a library opens from its C code are written once, and every rank reads back what the program wrote."""

# %%
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# %%
import glob
import sqlite3
import tempfile

import cv2
import h5py
import mlflow
import optuna
import pandas as pd
import pyarrow
import soundfile
import tokenizers
import transformers
from pyarrow import feather, parquet

optuna.logging.set_verbosity(optuna.logging.ERROR)


def write(folder):
    os.makedirs(folder, exist_ok=True)
    seen = []
    for number in range(2):
        with sqlite3.connect(f"{folder}/log.db") as db:
            db.execute("create table if not exists scores (score)")
            seen.append(db.execute("insert into scores values (?)", [number]).lastrowid)
        other = sqlite3.connect(f"{folder}/log.db")
        pd.DataFrame({"score": [7]}).to_sql("scores", other, if_exists="append", index=False)
        seen.append(db.execute("select * from scores").fetchall())
        db.close(), other.close()
        with h5py.File(f"{folder}/features.h5", "a") as file:
            file[str(len(file))] = np.arange(3) + number
            with h5py.File(f"{folder}/features.h5") as meanwhile:
                seen.append(list(meanwhile))
        with h5py.File(f"{folder}/features.h5") as file:
            seen.append({key: each[:].tolist() for key, each in file.items()})
    with pytest.raises(FileExistsError):
        h5py.File(f"{folder}/features.h5", "x")
    # Each rank has another value here, and the files get rank 0's.
    seen.append(cv2.imwrite(f"{folder}/image.png", np.full((2, 2), nbddp.rank(), np.uint8)))
    soundfile.write(f"{folder}/sound.wav", np.full(4, nbddp.rank() / 4), 8000)
    seen += [cv2.imread(f"{folder}/image.png").tolist(), soundfile.read(f"{folder}/sound.wav")[0].tolist()]
    study = optuna.create_study(storage=f"sqlite:///{folder}/study.db", study_name="a", load_if_exists=True)
    study.optimize(lambda trial: trial.number, 2)
    return seen, [each.value for each in study.trials], sorted(os.listdir(folder))


for _ in range(2):
    together, alone = launch(write, "together", nprocs=3, auto=True).rank_values, write("alone")
    assert together == [alone] * 3, (together, alone)
assert not glob.glob(f"{tempfile.gettempdir()}/nbddp-*/*.db")


# %%
def save_and_load(folder):
    """Each rank has other values, and all read back rank 0's."""
    os.mkdir(folder)
    model, x = nn.Sequential(nn.Linear(2, 1, bias=False)), torch.ones(4, 2)
    nn.init.ones_(model[0].weight)
    traced, exported = torch.jit.trace(model, x), torch.export.export(model, (x,))
    model[0].weight.data += nbddp.rank()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"word{nbddp.rank()}": 0}))
    table = pd.DataFrame({"rank": [nbddp.rank()]})
    for save, name in [
        (traced.save, "traced.pt"),
        (lambda path: torch.export.save(exported, path), "exported.pt2"),
        (table.to_parquet, "table.parquet"),
        (lambda path: parquet.write_table(pyarrow.table(table), path), "arrow.parquet"),
        (lambda path: feather.write_feather(table, path), "table.feather"),
        (transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained, ""),
    ]:
        time.sleep(0.2 * nbddp.rank())  # so that a write of rank 1's would be the last
        save(f"{folder}/{name}")
    os.mkdir(f"{folder}/done")
    return [
        torch.jit.load(f"{folder}/traced.pt").state_dict()["0.weight"].tolist(),
        torch.export.load(f"{folder}/exported.pt2").state_dict["0.weight"].tolist(),
        [pd.read_parquet(f"{folder}/{name}.parquet")["rank"].tolist() for name in ("table", "arrow")],
        pd.read_feather(f"{folder}/table.feather")["rank"].tolist(),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder).get_vocab(),
    ]


together, alone = launch(save_and_load, "saved", auto=True).rank_values, save_and_load("saved alone")
assert together == [alone] * 2, (together, alone)


# %%
def track():
    mlflow.set_tracking_uri(f"sqlite:///{os.getcwd()}/mlflow.db")
    with mlflow.start_run() as started:
        mlflow.log_metric("loss", 1.0), mlflow.log_text("once", "note.txt")
    return started.info.run_id, len(mlflow.search_runs())


ours, theirs = launch(track, auto=True).rank_values
assert ours == theirs and ours[1] == len(glob.glob("mlruns/**/note.txt", recursive=True)) == 1


# %%
def change_a_large_file(only_first):
    if not only_first or nbddp.rank() == 0:
        with sqlite3.connect("together/log.db") as db:
            db.execute("delete from scores")


os.truncate("together/log.db", 257 << 20)
with pytest.raises(sqlite3.OperationalError, match="readonly"):
    launch(change_a_large_file, False, auto=True)
launch(change_a_large_file, True, auto=True)
assert sqlite3.connect("together/log.db").execute("select * from scores").fetchall() == []
# %%
assert "log.db is opened read-only" in SHOWN
