"""`python -m docc.cli`."""

import sys

from docc.cli import main

sys.exit(main())
