"""What the notebook sets for its process after the ranks' fork server has started."""

# %% %%ddp 2 --devices cpu
import resource

_hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (300, _hard))
# %%
import decimal
import locale
import os
import resource
import sys
import time

import nbddp


def look():
    os.umask(mask := os.umask(0))
    third = str(decimal.Decimal(1) / 3)
    return mask, time.localtime(0).tm_hour, third, sys.get_int_max_str_digits(), locale.setlocale(locale.LC_TIME)


before, limits = look(), resource.getrlimit(resource.RLIMIT_NOFILE)
zone, precision = os.environ.get("TZ"), decimal.getcontext().prec
os.environ["TZ"], decimal.getcontext().prec = "EAST-9", 3
os.umask(0o027), time.tzset(), sys.set_int_max_str_digits(0), locale.setlocale(locale.LC_TIME, "C.UTF-8")
resource.setrlimit(resource.RLIMIT_NOFILE, (limits[0] - 1, limits[1]))
expected = 0o027, 9, "0.333", 0, "C.UTF-8"
assert nbddp.notebook_launch(look, nprocs=2, devices="cpu").rank_values == [expected] * 2
# %% %%ddp
assert look() == expected and resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limits[0] - 1
# %%
os.environ.update(TZ=zone) if zone else os.environ.pop("TZ")
os.umask(before[0]), time.tzset(), sys.set_int_max_str_digits(before[3]), locale.setlocale(locale.LC_TIME, before[4])
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
decimal.getcontext().prec = precision
# %% %%ddp
assert look() == before
