# A metric's name that the display cannot encode does not end the training.
# %%
import json
import time

import nbddp

name = json.loads('"acc/\\ud83d"')  # half an emoji, as in a label that was cut short


def job():
    nbddp.log({name: 1.0})
    time.sleep(2)
    return "done"


try:
    value = nbddp.notebook_launch(job, nprocs=2).value
except Exception as error:
    value = type(error).__name__
assert value == "done", value
