"""`python -m nbddp`."""

import sys

from nbddp._cli import main

sys.exit(main())
