"""``python -m sb3_cpo``, which is the same as ``sb3-cpo``."""

import sys

from sb3_cpo.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
