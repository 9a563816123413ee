"""`python -m nbddp doctor`."""

import sys

from nbddp._doctor.report import main

sys.exit(main())
