import sys

from oprt.cli import main

sys.exit(main())
