"""`python -m tflrun`."""

import sys

try:
    from tflrun.cli import main
except KeyboardInterrupt:
    sys.exit(130)

sys.exit(main())
