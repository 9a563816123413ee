"""`python -m nbddp doctor`."""

import sys

from nbddp._doctor.main import main

sys.exit(main())
