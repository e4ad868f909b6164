from isogloss.cli import main

main()
