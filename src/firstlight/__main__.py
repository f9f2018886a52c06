import sys

from firstlight.entrypoints.cli import main

sys.exit(main())
