from bayesbandits.cli import main

main()
