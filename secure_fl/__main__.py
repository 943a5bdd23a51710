"""`python -m secure_fl`, the same as the `secure-fl` command."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        # `-m` puts the working folder first, where a received folder could shadow a library.
        del sys.path[0]
    from secure_fl.cli.main import main

    sys.exit(main())
