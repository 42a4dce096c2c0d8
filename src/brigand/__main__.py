from brigand.cli.main import main

main()
