from rollbook.cli import main

raise SystemExit(main())
