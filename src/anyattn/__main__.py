"""`python -m anyattn`."""

import sys

from anyattn._cli import main

if __name__ == "__main__":
    sys.exit(main())
