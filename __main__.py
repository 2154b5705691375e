"""`python -m splitreel`, which is the form that torchrun takes."""

import sys

from .cli.main import main

sys.exit(main())
