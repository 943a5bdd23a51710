"""`python -m secure_fl`, the same as the `secure-fl` command."""

import sys

from secure_fl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
