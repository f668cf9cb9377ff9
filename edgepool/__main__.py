from edgepool.cli import main

main()
