# A suspended cell rank does not block plain cells of the kernel.
# %%
import os
import signal

import nbddp

# %% %%ddp 2
rows = [{"a": [i]} for i in range(30_000)]
pids = nbddp.gather(os.getpid())
# %%
os.kill(pids[1], signal.SIGSTOP)
# %%
del rows
# %%
os.kill(pids[1], signal.SIGCONT)
