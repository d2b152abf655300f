from detbake.cli import main

main()
