from gpurt.cli import main

raise SystemExit(main())
