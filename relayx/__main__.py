from relayx.cli import main

raise SystemExit(main())
