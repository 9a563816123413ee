# A line in metrics.jsonl that is no record is skipped, as half a line is, and the run still opens and resumes.
# %%
import nbddp


def job():
    nbddp.restore({})
    nbddp.log(loss=1.0)
    nbddp.save({"epoch": 1})


nbddp.notebook_launch(job, nprocs=2, run_dir="r")
with open("r/metrics.jsonl", "a") as file:
    file.write('{"test_accuracy": 0.9}\n')
assert nbddp.load_run("r").metrics["loss"] == [1.0]
nbddp.notebook_launch(job, nprocs=2, run_dir="r", resume=True)
