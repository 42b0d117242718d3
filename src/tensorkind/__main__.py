from tensorkind.cli.main import main

main()
