import sys

from effort.cli import main

sys.exit(main())
