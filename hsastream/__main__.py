from hsastream.cli import main

raise SystemExit(main())
