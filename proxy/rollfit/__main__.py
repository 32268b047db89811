from rollfit.cli import main

main()
