from lens_arith.cli.main import main

raise SystemExit(main())
