from fieldmark.cli.main import main

raise SystemExit(main())
