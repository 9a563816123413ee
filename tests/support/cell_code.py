"""A cell's code as the body of a function, where ruff can read it. The function itself is never called.

@nb.run
def cell():
    global model            # says that later cells use it, and is left out
    # %%ddp 2               # a magic is written as a comment
    model = train()
"""

import inspect
import re
import textwrap


def cell_text(code):
    if isinstance(code, str):
        return textwrap.dedent(code)
    body = re.split(r"^ *def \w+\(\):.*\n", inspect.getsource(code), maxsplit=1, flags=re.MULTILINE)[1]
    body = re.sub(r"\Aglobal (.*\\\n)*.*\n+|  # noqa.*", "", textwrap.dedent(body))
    return "\n" + re.sub(r"^( *)# (?=%|!)", r"\1", body, flags=re.MULTILINE)
